"""The configuration, the candidates and the cost model of the sm90 GEMM."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorcore.kernels.sm90.gemm import STAGING_OFFSET
from tensorcore.kernels.sm90.pipeline import MAX_STAGE_COUNT
from tensorcore.kernels.sm90.split_k import get_exchange_bytes
from tensorcore.kernels.sm90.tiles import BOX_BYTES, WGMMA_M, TileShape
from tensorcore.runtime.tensor import ALIGNMENT, CACHE_LINE_BYTES, ceil_div
from tensorcore.target import Target

MIN_SPLIT_K_TILES = 5
_MAX_SMALL_TILE_AREA = 128 * 128
_COLUMN_INPUTS_BYTES = 2048
_MAX_TAIL_CANDIDATE_COUNT = 8
_MIN_PARTITIONED_K_TILE_COUNT = 256
#: A main loop over at most this much of K is too short to hide the epilogue's loads and stores.
_MAX_SHORT_K_BYTES = 256
#: Each is (cluster_m, cluster_n, split_k). Multicast and split-K are mutually exclusive.
_CLUSTER_SHAPES = (1, 1, 1), (1, 2, 1), (2, 1, 1), (2, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8)


@dataclass(frozen=True, kw_only=True)
class Sm90Config:
    """The configuration of the `wgmma` algorithm.

    `cluster_m` blocks along M multicast their loads of B, and `cluster_n` blocks along N those of A. Or else `split_k`
    blocks share a tile. With `split_tail`, the rows past the last whole wave get a launch, and a tile, of their own.
    In a GEMM of one matrix, `k_partition_count` ranges of K run as a batch, and another launch adds their sums.
    """

    tile_m: int
    tile_n: int
    tile_k_bytes: int = 128
    consumer_warpgroup_count: int
    stage_count: int = 2
    epilogue_subtile_count: int = 1
    epilogue_stage_count: int = 1  # staging buffers, of one subtile each
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    promotion_interval: int = 0  # K tiles between additions to a separate fp32 accumulator
    split_tail: bool = False
    k_partition_count: int = 1

    def __post_init__(self) -> None:
        is_multicast_valid = {self.cluster_m, self.cluster_n} <= {1, 2}
        if not is_multicast_valid or self.split_k not in (1, 2, 4, 8) or 1 < self.split_k < self.cluster_size:
            raise ValueError(f"{self}: a cluster is either up to 2 × 2 tiles, or a split_k of 2, 4 or 8")
        warp_count = 4 * self.tile.consumer_warpgroup_count
        if warp_count > 4 and warp_count % self.split_k:
            raise ValueError(f"{self}: split_k must divide the tile's {warp_count} warps")
        if not 2 <= self.stage_count <= MAX_STAGE_COUNT:
            raise ValueError(f"{self}: stage_count must be from 2 to {MAX_STAGE_COUNT}")
        if self.epilogue_stage_count not in (1, 2) or self.k_partition_count < 1:
            raise ValueError(f"{self}: epilogue_stage_count must be 1 or 2, and k_partition_count positive")

    @functools.cached_property
    def tile(self) -> TileShape:
        """A small tile is always compiled with split-K, so that one kernel serves every K."""
        is_small = (
            self.tile_m == WGMMA_M * self.consumer_warpgroup_count and self.tile_m * self.tile_n <= _MAX_SMALL_TILE_AREA
        )
        return TileShape(
            m=self.tile_m,
            n=self.tile_n,
            consumer_warpgroup_count=self.consumer_warpgroup_count,
            k_bytes=self.tile_k_bytes,
            supports_split_k=is_small or self.split_k > 1,
        )

    @functools.cached_property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k


BASE_CONFIGS = (
    Sm90Config(tile_m=128, tile_n=256, consumer_warpgroup_count=2),
    Sm90Config(tile_m=192, tile_n=192, consumer_warpgroup_count=3),
    Sm90Config(tile_m=192, tile_n=128, consumer_warpgroup_count=3),
    Sm90Config(tile_m=128, tile_n=192, consumer_warpgroup_count=2),
    Sm90Config(tile_m=256, tile_n=64, consumer_warpgroup_count=2),
    Sm90Config(tile_m=128, tile_n=128, consumer_warpgroup_count=2),
    Sm90Config(tile_m=64, tile_n=192, consumer_warpgroup_count=1),
    Sm90Config(tile_m=64, tile_n=128, consumer_warpgroup_count=1),
    Sm90Config(tile_m=128, tile_n=64, consumer_warpgroup_count=2),
    Sm90Config(tile_m=64, tile_n=64, consumer_warpgroup_count=1),
)


@dataclass(frozen=True, kw_only=True)
class ProblemShape:
    """All that the choice of a configuration depends on."""

    batch_count: int
    m: int
    n: int
    k_tile_count: int
    tile_k_bytes: int = 128
    output_itemsize: int = 2
    a_row_stride_bytes: int = CACHE_LINE_BYTES
    b_row_stride_bytes: int = CACHE_LINE_BYTES
    is_im2col: bool = False
    promotion_interval: int = 0


class CostModel(NamedTuple):
    """The parameters of `estimate_cycles`, which experiments/fit_cost_model.py fits.

    L2 merges the requests of many blocks for one whole cache line, and no others. So the cost of a row, relative to one
    that starts on a line, depends on its alignment unless it is multicast.
    """

    l2_bytes_per_cycle: float = 11750  # for all multiprocessors together
    sector_aligned_row_cost: float = 1.5  # aligned to 32 or 64 bytes
    unaligned_row_cost: float = 4.0  # aligned to 16 bytes
    multicast_row_cost: float = 0.5
    im2col_row_cost: float = 2.5
    multicast_im2col_row_cost: float = 1.8
    k_tile_cycles: float = 180
    multicast_cycles: float = 550
    launch_cycles: float = 3200
    epilogue_elements_per_cycle: float = 5.2
    split_k_bytes_per_cycle: float = 25
    tail_penalty: float = 1.1  # The nearly empty wave that a tail launch replaces is faster than its estimate.


COST_MODEL = CostModel()


class _CostTerms(NamedTuple):
    """A configuration, and the parts of its estimate that do not depend on M."""

    config: Sm90Config
    multi_wave_config: Sm90Config  # replaces it where a block has several tiles
    row_block_count: int  # the blocks that cover one cluster's rows
    wave_size: int
    k_tile_count: int  # of one block
    a_row_cost: float
    b_tile_cost: float
    cluster_cycles: float


class _SearchSpace(NamedTuple):
    candidates: list[_CostTerms]
    min_tail_cycles: float  # a lower bound on the estimate of any tail launch


def select_config(shape: ProblemShape, target: Target) -> Sm90Config:
    """Return the candidate with the fewest estimated cycles, with or without a tail launch."""
    candidates, min_tail_cycles = _get_search_space(replace(shape, m=0), target)
    ranking = _rank_candidates(candidates, shape.m)
    best_cycles, best = ranking[0]
    split_tail = False
    for terms, head_rows in _list_tail_candidates(ranking, shape.m):
        head_cycles = _estimate_launch(terms, head_rows, COST_MODEL)
        if (head_cycles + min_tail_cycles) * COST_MODEL.tail_penalty >= best_cycles:
            continue
        tail_cycles, _ = _rank_candidates(candidates, shape.m - head_rows, allow_split_k=False)[0]
        cycles = (head_cycles + tail_cycles) * COST_MODEL.tail_penalty
        if cycles < best_cycles:
            best_cycles = cycles
            best = terms
            split_tail = True
    return _make_config(best, shape.m, split_tail)


def list_partitioned_configs(shape: ProblemShape, unpartitioned: Sm90Config, target: Target) -> list[Sm90Config]:
    """Return the partitions of K that are estimated to beat `unpartitioned`, the fastest first.

    A cluster splits K at most 8 ways, which leaves most of the GPU idle if the output has few tiles.
    """
    is_gpu_idle = 2 * get_block_count(shape, unpartitioned) <= target.multiprocessor_count
    if shape.batch_count > 1 or shape.k_tile_count < _MIN_PARTITIONED_K_TILE_COUNT or not is_gpu_idle:
        return []
    cycles = {}
    for count in 2, 4, 8, 16:
        batched = replace(shape, batch_count=count, k_tile_count=shape.k_tile_count // count, output_itemsize=4)
        config = select_config(batched, target)
        cycles[replace(config, k_partition_count=count)] = estimate_cycles(batched, config, target)
    # The reduction is a launch, and so is any remainder of K.
    limit = estimate_cycles(shape, unpartitioned, target) - 3 * COST_MODEL.launch_cycles
    return sorted((config for config in cycles if cycles[config] < limit), key=cycles.__getitem__)


def list_configs(shape: ProblemShape, target: Target) -> list[Sm90Config]:
    """Return each tile with each cluster shape that applies, the fastest estimate first, and then some with a tail."""
    ranking = _rank_candidates(_get_search_space(replace(shape, m=0), target).candidates, shape.m)
    with_tail = [_make_config(terms, shape.m, split_tail=True) for terms, _ in _list_tail_candidates(ranking, shape.m)]
    return [_make_config(terms, shape.m) for _, terms in ranking] + with_tail


def split_tail_launch(shape: ProblemShape, config: Sm90Config, target: Target) -> list[tuple[ProblemShape, Sm90Config]]:
    """Return the launches. A tail does not split K, so that a row's result does not depend on its index."""
    head_rows = config.split_tail and _get_head_rows(_compute_cost_terms(shape, config, target, COST_MODEL), shape.m)
    if not head_rows:
        return [(shape, config)]
    tail = replace(shape, m=shape.m - head_rows, promotion_interval=config.promotion_interval)
    candidates = _get_search_space(replace(tail, m=0), target).candidates
    _, terms = _rank_candidates(candidates, tail.m, allow_split_k=False)[0]
    return [(replace(shape, m=head_rows), config), (tail, _make_config(terms, tail.m))]


def get_block_count(shape: ProblemShape, config: Sm90Config) -> int:
    """Return the blocks that it would take to give each one tile."""
    return ceil_div(shape.m, config.tile_m * config.cluster_m) * _get_row_block_count(shape, config)


def get_wave_size(config: Sm90Config, target: Target) -> int:
    """Return the blocks that run at once. A cluster stays in one GPC of 16 or 18 multiprocessors, which wastes some."""
    cluster_size = config.cluster_size
    usable_count = target.multiprocessor_count if cluster_size <= 2 else target.multiprocessor_count * 10 // 11
    return max(usable_count // cluster_size, 1) * cluster_size


def estimate_cycles(shape: ProblemShape, config: Sm90Config, target: Target, model: CostModel = COST_MODEL) -> float:
    """Estimate one launch."""
    return _estimate_launch(_compute_cost_terms(shape, config, target, model), shape.m, model)


def _rank_candidates(
    candidates: Sequence[_CostTerms], m: int, allow_split_k: bool = True
) -> list[tuple[float, _CostTerms]]:
    """Return the candidates that apply to `m` rows with their cycles, the fewest first. Split-K must fit one wave."""
    ranking = []
    for terms in candidates:
        config = terms.config
        if config.split_k > 1:
            applies = allow_split_k and ceil_div(m, config.tile_m) * terms.row_block_count <= terms.wave_size
        else:
            applies = config.cluster_m == 1 or m > config.tile_m
        if applies:
            ranking.append((_estimate_launch(terms, m, COST_MODEL), terms))
    return sorted(ranking, key=operator.itemgetter(0))


def _list_tail_candidates(ranking: list[tuple[float, _CostTerms]], m: int) -> list[tuple[_CostTerms, int]]:
    """Return the best candidates whose whole waves cover most of the `m` rows, each with the rows that they cover."""
    candidates = ((terms, rows) for _, terms in ranking if (rows := _get_head_rows(terms, m)) > 0.6 * m)
    return list(itertools.islice(candidates, _MAX_TAIL_CANDIDATE_COUNT))


def _make_config(terms: _CostTerms, m: int, split_tail: bool = False) -> Sm90Config:
    """Return the configuration with no more stages than a block has K tiles to load."""
    config = terms.config
    wave_count = ceil_div(ceil_div(m, config.tile_m * config.cluster_m) * terms.row_block_count, terms.wave_size)
    if wave_count > 1:
        config = terms.multi_wave_config
    stage_count = min(config.stage_count, max(2, wave_count * terms.k_tile_count))
    if stage_count == config.stage_count and not split_tail:
        return config
    return replace(config, stage_count=stage_count, split_tail=split_tail)


@functools.lru_cache(maxsize=1024)
def _get_search_space(shape: ProblemShape, target: Target) -> _SearchSpace:
    """Return the candidates for any row count, so that a new one only evaluates them. `shape.m` is not read."""
    # L2 merges requests for whole cache lines, so multicast helps only unaligned or im2col loads.
    use_multicast = max(_get_row_costs(shape, COST_MODEL)) > 1
    needs_fourth_stage = shape.k_tile_count >= 4 and shape.output_itemsize == 2 and not shape.is_im2col
    configs = _list_fitting_configs(
        target,
        tile_k_bytes=shape.tile_k_bytes,
        output_itemsize=shape.output_itemsize,
        promotion_interval=shape.promotion_interval,
        multicast_stage_count=4 if needs_fourth_stage else 3,
    )
    candidates = [
        _compute_cost_terms(shape, config, target, COST_MODEL)
        for config in configs
        if (config.cluster_m == 1 or (use_multicast and not shape.is_im2col))
        and (config.cluster_n == 1 or (use_multicast and ceil_div(shape.n, config.tile_n) % 2 == 0))
        and (config.split_k == 1 or shape.k_tile_count >= max(MIN_SPLIT_K_TILES, config.split_k))
    ]
    one_row_cycles = [_estimate_launch(terms, 1, COST_MODEL) for terms in candidates if terms.config.split_k == 1]
    return _SearchSpace(candidates=candidates, min_tail_cycles=min(one_row_cycles))


@functools.cache
def _list_fitting_configs(
    target: Target, *, tile_k_bytes: int, output_itemsize: int, promotion_interval: int, multicast_stage_count: int
) -> tuple[Sm90Config, ...]:
    """Return each tile with each cluster shape, and as many stages as fit.

    The epilogue has the fewest subtiles that leave memory for three stages, or for `multicast_stage_count` if blocks
    wait for one another.
    """
    configs = []
    available_bytes = target.max_shared_bytes - STAGING_OFFSET - _COLUMN_INPUTS_BYTES
    for base, (cluster_m, cluster_n, split_k) in itertools.product(BASE_CONFIGS, _CLUSTER_SHAPES):
        tile = replace(base.tile, k_bytes=tile_k_bytes)
        row_bytes = tile.n * output_itemsize
        if row_bytes % BOX_BYTES or (promotion_interval and not base.tile.can_promote(promotion_interval)):
            continue
        if (split_k > 1 and not tile.supports_split_k) or cluster_m * cluster_n * split_k > target.gpu.max_cluster_size:
            continue
        min_stage_count = multicast_stage_count if cluster_m * cluster_n > 1 else 3
        subtile_count = next(
            count
            for count in (1, 2, 3, 4)
            if row_bytes % (count * BOX_BYTES) == 0
            and tile.m * row_bytes / count <= available_bytes - min_stage_count * tile.stage_bytes
        )
        pipeline_bytes = available_bytes - tile.m * row_bytes // subtile_count - get_exchange_bytes(tile, split_k)
        if pipeline_bytes >= 2 * tile.stage_bytes:
            config = replace(
                base,
                tile_k_bytes=tile_k_bytes,
                stage_count=min(pipeline_bytes // tile.stage_bytes, MAX_STAGE_COUNT),
                epilogue_subtile_count=subtile_count,
                cluster_m=cluster_m,
                cluster_n=cluster_n,
                split_k=split_k,
                promotion_interval=promotion_interval,
            )
            configs.append(config)
    return tuple(configs)


@functools.cache
def _add_epilogue_stage(config: Sm90Config, target: Target, output_itemsize: int) -> Sm90Config:
    """Return `config` with two staging buffers, of the fewest subtiles that leave memory for more than a short K."""
    row_bytes = config.tile_n * output_itemsize
    for subtile_count in 1, 2, 3, 4:
        staging_bytes = 2 * (config.tile_m * row_bytes // subtile_count + _COLUMN_INPUTS_BYTES)
        stage_count = (target.max_shared_bytes - STAGING_OFFSET - staging_bytes) // config.tile.stage_bytes
        if row_bytes % (subtile_count * BOX_BYTES) == 0 and stage_count * config.tile_k_bytes > _MAX_SHORT_K_BYTES:
            stage_count = min(stage_count, MAX_STAGE_COUNT)
            return replace(
                config, stage_count=stage_count, epilogue_subtile_count=subtile_count, epilogue_stage_count=2
            )
    return config


def _compute_cost_terms(shape: ProblemShape, config: Sm90Config, target: Target, model: CostModel) -> _CostTerms:
    a_cost, b_cost = _get_row_costs(shape, model)
    if config.cluster_n > 1:
        a_cost = model.multicast_im2col_row_cost if shape.is_im2col else model.multicast_row_cost
    if config.cluster_m > 1:
        b_cost = model.multicast_row_cost
    has_short_k = shape.k_tile_count * shape.tile_k_bytes <= _MAX_SHORT_K_BYTES
    is_staged = shape.output_itemsize > 0
    multi_wave_config = config
    if has_short_k and is_staged and config.split_k == 1:
        multi_wave_config = _add_epilogue_stage(config, target, shape.output_itemsize)
    cluster_cycles = get_exchange_bytes(config.tile, config.split_k) / model.split_k_bytes_per_cycle
    return _CostTerms(
        config=config,
        multi_wave_config=multi_wave_config,
        row_block_count=_get_row_block_count(shape, config),
        wave_size=get_wave_size(config, target),
        k_tile_count=ceil_div(shape.k_tile_count, config.split_k),
        a_row_cost=a_cost,
        b_tile_cost=shape.n / ceil_div(shape.n, config.tile_n) * b_cost,
        cluster_cycles=cluster_cycles + model.multicast_cycles * (config.cluster_m * config.cluster_n > 1),
    )


def _estimate_launch(terms: _CostTerms, m: int, model: CostModel) -> float:
    """A K tile takes somewhat longer than the slower of the tensor cores and L2."""
    config, _, row_block_count, wave_size, k_tile_count, a_row_cost, b_tile_cost, cluster_cycles = terms
    load_cost = m / ceil_div(m, config.tile_m) * a_row_cost + b_tile_cost
    tile_area = config.tile_m * config.tile_n
    full_wave_count, last_wave_size = divmod(ceil_div(m, config.tile_m * config.cluster_m) * row_block_count, wave_size)
    cycles = model.launch_cycles
    for wave_count, block_count in (full_wave_count, wave_size), (1, last_wave_size):
        if wave_count and block_count:
            cycles_per_k_byte = math.hypot(tile_area / 4096, block_count * load_cost / model.l2_bytes_per_cycle)
            mainloop_cycles = k_tile_count * (config.tile_k_bytes * cycles_per_k_byte + model.k_tile_cycles)
            cycles += wave_count * (mainloop_cycles + tile_area / model.epilogue_elements_per_cycle)
    return cycles + cluster_cycles


def _get_row_costs(shape: ProblemShape, model: CostModel) -> tuple[float, float]:
    def get_row_cost(row_stride_bytes: int) -> float:
        alignment = math.gcd(row_stride_bytes, CACHE_LINE_BYTES)
        if alignment == CACHE_LINE_BYTES:
            return 1
        return model.sector_aligned_row_cost if alignment > ALIGNMENT else model.unaligned_row_cost

    a_cost = model.im2col_row_cost if shape.is_im2col else get_row_cost(shape.a_row_stride_bytes)
    return a_cost, get_row_cost(shape.b_row_stride_bytes)


def _get_row_block_count(shape: ProblemShape, config: Sm90Config) -> int:
    return shape.batch_count * ceil_div(shape.n, config.tile_n * config.cluster_n) * config.cluster_size


def _get_head_rows(terms: _CostTerms, m: int) -> int:
    """Return how many of `m` rows whole waves cover, or 0 if that leaves nothing for a tail."""
    config = terms.config
    cluster_rows = config.tile_m * config.cluster_m
    full_wave_blocks = ceil_div(m, cluster_rows) * terms.row_block_count // terms.wave_size * terms.wave_size
    row_count = full_wave_blocks // terms.row_block_count * cluster_rows
    return row_count if row_count < m and config.split_k == 1 else 0
