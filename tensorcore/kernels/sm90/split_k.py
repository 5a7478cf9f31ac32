"""Split-K within a cluster: its blocks add their accumulators through distributed shared memory, in a fixed order."""

from numba import cuda, float32

from tensorcore import ptx
from tensorcore.kernels.indexing import unsigned_divmod
from tensorcore.kernels.sm90.tiles import TileShape
from tensorcore.kernels.types import NumbaType, Registers


def get_exchange_bytes(tile: TileShape, split_k: int) -> int:
    """Return the shared memory in which a block receives partial sums."""
    return max(4 * tile.consumer_warpgroup_count, split_k) * tile.warp_accumulator_bytes if split_k > 1 else 0


def make_cluster_reduce(tile: TileShape, accumulator_type: NumbaType) -> ptx.Op:
    """Return a reduction that is true in the warps whose accumulator then holds the whole sum.

    Each block owns the rows of a range of warps, so that all blocks share the traffic and the epilogue.
    """
    vector_count = tile.n // 8
    warp_bytes = tile.warp_accumulator_bytes
    warp_count = 4 * tile.consumer_warpgroup_count
    store_remote = ptx.store_remote(accumulator_type == float32)
    load_vector = ptx.load("shared", 16)

    @ptx.device
    def reduce_cluster(accumulator: Registers, exchange: int, barrier: int, warp: int, split_k: int, rank: int) -> bool:
        owner_rank, first_buffer = unsigned_divmod(warp * min(split_k, warp_count), warp_count)
        lane = cuda.threadIdx.x & 31
        lane_address = exchange + first_buffer * warp_bytes + lane * 16
        if owner_rank != rank:
            remote_address = ptx.cluster_address(lane_address + rank * warp_bytes, owner_rank)
            remote_barrier = ptx.cluster_address(barrier, owner_rank)
            for i in ptx.unroll(vector_count):
                store_remote(remote_address + i * 512, accumulator[4 * i :], remote_barrier)
            return False
        if lane == 0:
            ptx.mbarrier_expect(barrier, (split_k - 1) * warp_bytes)
        ptx.mbarrier_wait(barrier, 0)
        partial_sums = cuda.local.array(4, accumulator_type)
        for rank_mask in ptx.loop(1, split_k, 1):
            for i in ptx.unroll(vector_count):
                load_vector(partial_sums, lane_address + (rank ^ rank_mask) * warp_bytes + i * 512)
                for j in ptx.unroll(4):
                    accumulator[4 * i + j] += partial_sums[j]
        return True

    return reduce_cluster
