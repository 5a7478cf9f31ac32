"""Selects the tiles of attention from the registers and shared memory that they need. No timing informs the choice."""

from dataclasses import replace

from tensorcore.kernels.attention import AttentionConfig
from tensorcore.runtime.tensor import ceil_div, round_up
from tensorcore.target import KIB, Target

MAX_HEAD_DIM = 256
_MAX_KEY_TILE = 256
_MAX_MASKED_KEY_TILE = 64  # The mask takes as many registers as the scores.


def get_tile_width(head_dim: int) -> int:
    """Return the columns of a tile that holds whole heads. Loads pad it with zeros."""
    return round_up(head_dim, 16)


def select_config(
    target: Target, shape: tuple[int, ...], key_length: int, is_causal: bool, has_mask: bool = False
) -> AttentionConfig:
    """Return the first candidate that fits. `shape` is the queries', with the values' `head_dim` if that is larger."""
    batch_size, head_count, query_length, head_dim = shape
    width = get_tile_width(head_dim)
    if target.supports_wgmma:
        # Up to 256 keys are one tile, with no padding to compute. Causal tiles differ in cost, so they are not
        # assigned statically to a persistent grid.
        is_short = key_length <= _MAX_KEY_TILE and width <= 80
        tile_n = round_up(key_length, 16) if is_short else 128 if width <= 128 else 64
        tile_n = min(tile_n, _MAX_MASKED_KEY_TILE) if has_mask else tile_n
        base = AttentionConfig(tile_m=128, tile_n=tile_n, warpgroup_count=2, stage_count=2, is_persistent=not is_causal)
        if batch_size * head_count * ceil_div(query_length, 64) <= target.multiprocessor_count:
            # Each warpgroup gets a multiprocessor of its own.
            base = replace(base, tile_m=64, warpgroup_count=1, use_pingpong=False)
        elif is_short and max(query_length, key_length) <= 64:
            # A second warpgroup would get only padding, so a second block hides the latency.
            return replace(
                base, tile_m=64, warpgroup_count=1, query_stage_count=2, min_blocks_per_sm=2, use_pingpong=False
            )
        candidates = [replace(base, stage_count=3, query_stage_count=2), replace(base, query_stage_count=2), base]
    else:
        max_wide_tile_width = 128 if target.supports_cp_async else 96  # Turing's copies take registers too.
        candidates = [
            AttentionConfig(
                tile_m=64 * warpgroup_count, tile_n=tile_n, warpgroup_count=warpgroup_count, stage_count=count
            )
            for tile_n in ((64, 32) if width <= max_wide_tile_width else (32, 16))
            for count in ((2, 1) if target.supports_cp_async else (1,))
            for warpgroup_count in (2, 1)
        ]
    return next(config for config in candidates if _get_shared_bytes(target, config, width) <= target.max_shared_bytes)


def _get_shared_bytes(target: Target, config: AttentionConfig, width: int) -> int:
    """Return an upper bound on the stages, the barriers and the store's staging buffers."""
    query_bytes = config.query_stage_count * round_up(config.tile_m * width * 2, KIB)
    key_bytes = config.stage_count * round_up(config.tile_n * width * 2, KIB)
    staging_bytes = 16 * KIB * config.warpgroup_count if target.supports_tma else 0
    return query_bytes + 2 * key_bytes + staging_bytes + KIB
