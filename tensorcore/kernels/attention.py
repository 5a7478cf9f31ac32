"""FlashAttention's forward pass, written with the public `tc.tile` and `tc.ptx` alone.

A block takes one tile of queries and streams the keys and values past it. Each key tile gives a tile of scores, whose
softmax weights become the A operand of the next product without leaving the registers. The softmax is online: when a
row's maximum grows, its sum and its output so far are rescaled. So no array is quadratic in the length.

The loop is software-pipelined as in FlashAttention-3. On Hopper, the tensor cores multiply the previous weights by
their values while the softmax of the current scores runs, and the consumer warpgroups alternate on the tensor cores.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numba import cuda, float32, int32

from tensorcore import ptx, tile
from tensorcore.jit.numba_compat import Kernel
from tensorcore.tile.types import RegisterTile, TiledArray

#: A row's initial maximum is finite, so that a row with only masked scores gets weights of 0, not NaN.
_LOWEST_FLOAT = float(np.finfo(np.float32).min)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The tiles and the schedule. The last three fields matter only on Hopper."""

    tile_m: int  # queries: a multiple of 64 for each warpgroup
    tile_n: int  # keys
    warpgroup_count: int
    stage_count: int  # of the keys, and of the values
    query_stage_count: int = 1
    min_blocks_per_sm: int = 1
    is_persistent: bool = False
    warp_specialized: bool = True
    producer_registers: int = 24
    use_pingpong: bool = True

    @property
    def thread_count(self) -> int:
        return 128 * self.warpgroup_count


@functools.cache
def make_attention_kernel(
    config: AttentionConfig,
    *,
    is_causal: bool,
    has_mask: bool,
    has_one_key_tile: bool,
    is_scale_positive: bool,
    use_pdl: bool,
) -> Kernel:
    """Return `kernel(query, key, value, out, scale, mask)`, where the weights are `2 ** (scale * scores)`.

    With `has_mask` they are `exp(scale * scores + mask)`, since a mask of the lowest float would overflow in base 2.
    """
    exponentiate = tile.exp if has_mask else tile.exp2
    tile_m = config.tile_m
    tile_n = config.tile_n
    stage_count = config.stage_count
    query_stage_count = config.query_stage_count
    use_pingpong = config.use_pingpong

    @ptx.device
    def get_query_tile(out: TiledArray, index: int) -> int:
        """Under a causal mask the last tiles take longest, so they go first."""
        return int32(out.tile_counts[2] - 1 - index if is_causal else index)

    @ptx.device
    def get_key_tile_count(key: TiledArray, query_tile: int) -> int:
        if has_one_key_tile:
            return int32(1)
        visible_count = int32(((query_tile + 1) * tile_m + tile_n - 1) // tile_n)
        return min(key.tile_counts[2], visible_count) if is_causal else key.tile_counts[2]

    @ptx.device
    def mask_scores(scores: RegisterTile, first_query: int, first_key: int, key_length: int) -> RegisterTile:
        """Most tiles lie wholly before both the diagonal and the last key, and skip the comparisons."""
        key_count = int32(key_length - first_key)
        if is_causal:
            first_row_count = int32(first_query + 1 - first_key)
            if min(first_row_count, key_count) < tile_n:
                visible_counts = tile.minimum(tile.row_indices(scores) + first_row_count, key_count)
                return tile.where(tile.column_indices(scores) < visible_counts, scores, -math.inf)
        elif key_count < tile_n:
            return tile.where(tile.column_indices(scores) < key_count, scores, -math.inf)
        return scores

    @ptx.device
    def add_mask(scores: RegisterTile, scale: float, mask: TiledArray, index: tuple[int, ...]) -> RegisterTile:
        """The mask repeats along its first two axes.

        With no mask, a positive scale is left to the exponent, where it costs no instruction.
        """
        if has_mask:
            batch, head, query_tile, key_tile = index
            return scores * scale + tile.load(mask[batch % mask.shape[0], head % mask.shape[1], query_tile, key_tile])
        return scores if is_scale_positive else scores * scale

    @ptx.device
    def compute_weights(
        scores: RegisterTile,
        row_max: RegisterTile,
        scale: float,
        first_query: int,
        first_key: int,
        key_length: int,
    ) -> tuple[RegisterTile, RegisterTile]:
        """Return the unnormalized weights, and each row's largest exponent so far, which they are relative to."""
        if has_mask or not is_scale_positive:  # `add_mask` has then applied the scale.
            scale = float32(1)
        scores = mask_scores(scores, first_query, first_key, key_length)
        new_max = tile.maximum(row_max, tile.row_max(scores) * scale)
        return exponentiate(scores * scale - new_max), new_max

    @tile.configure(warp_specialized=config.warp_specialized, producer_registers=config.producer_registers)
    @cuda.jit(launch_bounds=(config.thread_count, config.min_blocks_per_sm))
    def attention(
        query: TiledArray, key: TiledArray, value: TiledArray, out: TiledArray, scale: float, mask: TiledArray
    ) -> None:
        queries = tile.pipeline(query, stage_count=query_stage_count)
        keys = tile.pipeline(key, stage_count=stage_count)
        values = tile.pipeline(value, stage_count=stage_count)
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()

        if tile.is_producer():
            for batch, head, index, _ in tile.schedule(out):
                query_tile = get_query_tile(out, index)
                key_tile_count = get_key_tile_count(key, query_tile)
                queries.produce(query[batch, head, query_tile, 0])
                keys.produce(key[batch, head, :key_tile_count, 0])
                values.produce(value[batch, head, :key_tile_count, 0])
            return

        pingpong = tile.ordered_barrier(enabled=use_pingpong)
        for batch, head, index, _ in tile.schedule(out):
            query_tile = get_query_tile(out, index)
            first_query = int32(query_tile * tile_m)
            key_tile_count = get_key_tile_count(key, query_tile)
            queries.load(query[batch, head, query_tile, 0])
            keys.load(key[batch, head, :key_tile_count, 0])
            values.load(value[batch, head, :key_tile_count, 0])

            q = queries.wait()
            scores = tile.wait(tile.mma(q, keys.wait().T))
            keys.release()
            scores = add_mask(scores, scale, mask, (batch, head, query_tile, int32(0)))
            row_max = tile.full((tile_m, 1), _LOWEST_FLOAT)
            weights, row_max = compute_weights(scores, row_max, scale, first_query, int32(0), key.shape[2])
            row_sum = tile.row_sum(weights)
            operand = tile.cast(weights, value.dtype)
            output = tile.zeros(out.tile_shape)

            for key_tile in ptx.loop(1, key_tile_count, 1):
                k = keys.wait()
                pingpong.wait()
                pending_scores = tile.mma(q, k.T)
                pending_output = tile.mma(operand, values.wait(), output)
                pingpong.arrive()
                scores = tile.wait(pending_scores, pending=1)
                keys.release()
                scores = add_mask(scores, scale, mask, (batch, head, query_tile, int32(key_tile)))
                first_key = int32(key_tile * tile_n)
                weights, new_max = compute_weights(scores, row_max, scale, first_query, first_key, key.shape[2])
                correction = exponentiate(row_max - new_max)
                row_max = new_max
                row_sum = tile.pin(row_sum * correction + tile.row_sum(weights))
                output = tile.wait(pending_output)
                values.release()
                output = output * correction
                operand = tile.cast(weights, value.dtype)

            queries.release()
            output = tile.wait(tile.mma(operand, values.wait(), output))
            values.release()
            normalizer = tile.where(row_sum == 0, 0.0, tile.reciprocal(row_sum))
            tile.store(out[batch, head, query_tile, 0], output * normalizer)

    return attention
