"""Hopper's tensor memory accelerator: one thread starts the copy of a whole box. Coordinates are in NumPy's order."""

from tensorcore.ptx.binding import instruction
from tensorcore.ptx.operands import B16, B32, Coordinates, Immediate, TensorMapAddress

_LOAD = "cp.async.bulk.tensor.<at>d.shared::cluster.global"
_COMPLETION = "mbarrier::complete_tx::bytes"
_OPERANDS = "[$destination], [$tensor, $at], [$barrier]"


@instruction(f"{_LOAD}.{_COMPLETION} {_OPERANDS};")
def tma_load(destination: B32, tensor: TensorMapAddress, at: Coordinates, barrier: B32) -> None:
    """Copy the box at `at` to shared memory, with zeros outside the tensor, and count its bytes on `barrier`."""


@instruction(f"{_LOAD}.{_COMPLETION}.multicast::cluster {_OPERANDS}, $blocks;")
def tma_multicast(destination: B32, tensor: TensorMapAddress, at: Coordinates, barrier: B32, blocks: B16) -> None:
    """`tma_load` into every block of the cluster whose bit is set in `blocks`."""


@instruction(f"{_LOAD}.im2col.{_COMPLETION} {_OPERANDS}, $tap;")
def tma_load_im2col(destination: B32, tensor: TensorMapAddress, at: Coordinates, barrier: B32, tap: B16) -> None:
    """Copy the inputs of one filter `tap` (row, column) for consecutive output pixels, from the window at `at`."""


@instruction(f"{_LOAD}.im2col.{_COMPLETION}.multicast::cluster {_OPERANDS}, $tap, $blocks;")
def tma_multicast_im2col(
    destination: B32, tensor: TensorMapAddress, at: Coordinates, barrier: B32, tap: B16, blocks: B16
) -> None:
    """`tma_load_im2col` into every block of the cluster whose bit is set in `blocks`."""


@instruction("cp.async.bulk.tensor.<at>d.global.shared::cta.bulk_group [$tensor, $at], [$source];")
def tma_store(tensor: TensorMapAddress, at: Coordinates, source: B32) -> None:
    """Copy a box from shared memory, discarding the elements outside the tensor."""


@instruction("cp.async.bulk.commit_group;")
def tma_store_commit() -> None:
    """Commit a group of this thread's stores."""


@instruction("cp.async.bulk.wait_group.read $pending;")
def tma_store_wait(pending: Immediate) -> None:
    """Wait until all but `pending` groups of this thread's stores have finished reading shared memory."""


@instruction("cp.async.bulk.prefetch.tensor.<at>d.L2.global [$tensor, $at];")
def tma_prefetch(tensor: TensorMapAddress, at: Coordinates) -> None:
    """Prefetch the box at `at` into the L2 cache."""


@instruction("prefetch.tensormap [$tensor];")
def tma_prefetch_map(tensor: TensorMapAddress) -> None:
    """Prefetch a tensor map ahead of its first use."""


@instruction("fence.proxy.async.shared::cta;")
def async_proxy_fence() -> None:
    """Order this thread's ordinary accesses to shared memory with those of TMA and `wgmma`."""
