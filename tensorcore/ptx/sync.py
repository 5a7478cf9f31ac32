"""Barriers among warps, blocks of a cluster and consecutive kernels."""

from tensorcore.ptx.binding import instruction
from tensorcore.ptx.language import device
from tensorcore.ptx.operands import B32, Immediate, Predicate


@instruction("bar.sync $barrier, $threads;")
def barrier_sync(barrier: B32, threads: B32) -> None:
    """Wait until `threads` threads have reached named barrier 1 to 15; `cuda.syncthreads` uses 0."""


@instruction("bar.arrive $barrier, $threads;")
def barrier_arrive(barrier: B32, threads: B32) -> None:
    """Count towards a named barrier without waiting for it."""


@instruction("shfl.sync.idx.b32 $result, $value, $lane, 31, -1;")
def shuffle(value: B32, lane: B32) -> B32:
    """The `value` of another lane. With a constant lane, the compiler knows that the result is warp-uniform."""


@instruction("shfl.sync.bfly.b32 $result, $value, $lane_mask, 31, -1;")
def shuffle_xor(value: B32, lane_mask: B32) -> B32:
    """The `value` of the lane whose index differs from this one's in the bits of `lane_mask`."""


@instruction("bar.warp.sync -1;")
def warp_sync() -> None:
    """Wait for all lanes of the warp, and order their accesses to memory."""


@instruction("elect.sync _|$result, -1;")
def elect() -> Predicate:
    """True in one lane of the warp, always the same one. From Hopper on."""


@instruction("mbarrier.init.shared::cta.b64 [$barrier], $arrivals;")
def mbarrier_init(barrier: B32, arrivals: B32) -> None:
    """Initialize an 8-byte barrier in shared memory, each phase of which ends after `arrivals` arrivals."""


@instruction("fence.mbarrier_init.release.cluster;")
def mbarrier_init_fence() -> None:
    """Publish this thread's new barriers to the cluster and to TMA."""


@instruction("mbarrier.arrive.shared::cta.b64 _, [$barrier];")
def mbarrier_arrive(barrier: B32) -> None:
    """Arrive at a barrier of this block."""


@instruction("mbarrier.arrive.shared::cluster.b64 _, [$barrier];")
def mbarrier_arrive_cluster(barrier: B32) -> None:
    """Arrive at a barrier whose address is a result of `cluster_address`."""


@instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $size;")
def mbarrier_expect(barrier: B32, size: B32) -> None:
    """Arrive, and keep the phase open until copies have delivered `size` more bytes."""


@instruction("mbarrier.try_wait.parity.shared::cta.b64 $result, [$barrier], $parity;")
def mbarrier_try_wait(barrier: B32, parity: B32) -> Predicate:
    """Whether the phase with this parity has ended. The thread may be suspended for a limited time first."""


@device
def mbarrier_wait(barrier: int, parity: int) -> None:
    """Wait for the end of the phase with this parity. On a new barrier, parity 1 passes at once.

    PTX: a loop of `mbarrier.try_wait.parity.shared::cta.b64`
    """
    while not mbarrier_try_wait(barrier, parity):
        pass


@instruction("mbarrier.test_wait.parity.shared.b64 $result, [$barrier], $parity;")
def mbarrier_test_wait(barrier: B32, parity: B32) -> Predicate:
    """Whether the phase with this parity has ended. Unlike `mbarrier_try_wait`, it exists from Ampere on."""


@instruction("mov.u32 $result, %cluster_ctarank;", pure=True)
def cluster_rank() -> B32:
    """This block's rank in its cluster, the special register `%cluster_ctarank`."""


@instruction("mapa.shared::cluster.u32 $result, $address, $rank;", pure=True)
def cluster_address(address: B32, rank: B32) -> B32:
    """The same shared address in another block of the cluster, for the `shared::cluster` space."""


@instruction("barrier.cluster.arrive;")
def cluster_arrive() -> None:
    """Arrive at the cluster's barrier, publishing this thread's writes."""


@instruction("barrier.cluster.arrive.relaxed;")
def cluster_arrive_relaxed() -> None:
    """Arrive at the cluster's barrier without waiting for this thread's writes."""


@instruction("barrier.cluster.wait;")
def cluster_wait() -> None:
    """Wait until every thread of the cluster has arrived or exited."""


@instruction("griddepcontrol.wait;")
def wait_for_previous_kernel() -> None:
    """Under programmatic dependent launch, wait until the previous kernel has finished. From Hopper on.

    After an ordinary launch, such as `tc.launch`, it returns at once.
    """


@instruction("griddepcontrol.launch_dependents;")
def start_next_kernel() -> None:
    """Let the next kernel start, if it uses programmatic dependent launch. From Hopper on."""


@instruction("setmaxnreg.dec.sync.aligned.u32 $count;")
def release_registers(count: Immediate) -> None:
    """Shrink each thread of the warpgroup to `count` registers."""


@instruction("setmaxnreg.inc.sync.aligned.u32 $count;")
def claim_registers(count: Immediate) -> None:
    """Grow each thread of the warpgroup to `count` registers, from those that others released."""


@instruction("trap;")
def trap() -> None:
    """Stop the kernel with an error."""
