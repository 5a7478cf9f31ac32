"""Launches the sm90 kernel for any loader: GEMM, convolution and binary layers all come through here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from tensorcore.dtypes import ELEMENT_TYPES, get_accumulator_dtype, get_mma_type
from tensorcore.kernels.epilogue.sm90 import Sm90EpilogueParams, StoreMethod, can_store, get_box_m, make_tma_epilogue
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.limbs import PASS_COUNT, LimbOperand
from tensorcore.kernels.sm90.gemm import STAGING_OFFSET, EpilogueFunctions, get_shared_bytes, make_gemm_kernel
from tensorcore.kernels.sm90.loaders import Loader, OperandMaps, make_limb_loader
from tensorcore.kernels.sm90.mainloop import MainloopParams
from tensorcore.kernels.sm90.planar_store import PlanarOutput
from tensorcore.kernels.sm90.tiles import BOX_BYTES
from tensorcore.kernels.types import Params, TensorMap
from tensorcore.ops.elementwise.copy import ensure_aligned, plan_copy, try_reshape
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.split_k import plan_reduce
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, NoTensorMap, Tensor, TiledMap, ceil_div, round_up
from tensorcore.tile.layout import TILE_ALIGNMENT
from tensorcore.tile.rasterization import make_tile_scheduler
from tensorcore.tuning.sm90 import ProblemShape, Sm90Config, get_block_count, get_wave_size, split_tail_launch

_GROUP_ROWS = 2048  # Tiles are rasterized along M for this many rows before moving along N.

#: For one launch's configuration and rows: the kernel's argument, and the device functions that take it.
type OperandFactory = Callable[[Sm90Config, range], tuple[Params, Loader]]
type EpilogueFactory = Callable[[Sm90Config], tuple[Params, EpilogueFunctions]]


def launch_sm90_kernel(
    plan: Plan,
    shape: ProblemShape,
    config: Sm90Config,
    ptx_types: tuple[str, str],
    make_operands: OperandFactory,
    make_epilogue: EpilogueFactory,
    prefetch_weights: bool = False,
) -> None:
    """Launch the kernel once, or twice if `config.split_tail`."""
    gpu = plan.target.gpu
    if config.split_k > shape.k_tile_count:
        raise ValueError(f"{shape.k_tile_count} K tiles cannot be split {config.split_k} ways")
    if config.k_partition_count > 1:
        raise ValueError(f"{config}: only a GEMM takes k_partition_count")
    if config.cluster_size > gpu.max_cluster_size:
        raise ValueError(
            f"{config} needs clusters of {config.cluster_size} blocks (cluster_m × cluster_n × split_k), "
            f"but {gpu.name} allows at most {gpu.max_cluster_size}"
        )
    if config.promotion_interval and not ELEMENT_TYPES[ptx_types[0]].is_float:
        raise ValueError("integer sums are exact, and cannot be promoted")
    rows = range(0)
    for launch_shape, launch_config in split_tail_launch(shape, config, plan.target):
        rows = range(rows.stop, rows.stop + launch_shape.m)
        tile = launch_config.tile
        operands, loader = make_operands(launch_config, rows)
        if ptx_types[0] == "s32":
            operands = LimbOperand(operands, k_tiles_per_pass=make_fast_divmod(shape.k_tile_count // PASS_COUNT))
            loader = make_limb_loader(loader)
        epilogue_params, epilogue = make_epilogue(launch_config)
        block_count = get_block_count(launch_shape, launch_config)
        if launch_config.split_k == 1:
            block_count = min(block_count, get_wave_size(launch_config, plan.target))
        cluster_rows = tile.m * launch_config.cluster_m
        shared_bytes = get_shared_bytes(tile, epilogue, launch_config.stage_count, launch_config.split_k)
        second_staging_offset = round_up(shared_bytes, TILE_ALIGNMENT)
        if launch_config.epilogue_stage_count == 2:
            shared_bytes = second_staging_offset + epilogue.shared_bytes
        params = MainloopParams(
            scheduler=make_tile_scheduler(
                shape.batch_count,
                tile_count_m=ceil_div(launch_shape.m, cluster_rows),
                tile_count_n=ceil_div(shape.n, tile.n * launch_config.cluster_n),
                group_m=ceil_div(_GROUP_ROWS, cluster_rows),
            ),
            first_row=rows.start,
            k_tile_count=shape.k_tile_count,
            stage_count=launch_config.stage_count,
            cluster_m=launch_config.cluster_m,
            cluster_n=launch_config.cluster_n,
            split_k=launch_config.split_k,
            prefetch_weights=int(prefetch_weights),
            cluster_count=block_count // launch_config.cluster_size,
            epilogue_stage_count=launch_config.epilogue_stage_count,
            staging_stride_bytes=second_staging_offset - STAGING_OFFSET,
        )
        plan.launch(
            make_gemm_kernel(tile, ptx_types, loader, epilogue, launch_config.promotion_interval),
            block_count,
            tile.thread_count,
            operands,
            epilogue_params,
            params,
            shared=shared_bytes,
            cluster=launch_config.cluster_size,
            use_pdl=True,
        )


def plan_sm90_kernel(
    plan: Plan,
    shape: ProblemShape,
    config: Sm90Config,
    make_operands: OperandFactory,
    *,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
) -> None:
    """Launch the kernel with the TMA epilogue. `out` reshapes to (batch, M, N), as the epilogue's inputs already are.

    An output whose dtype the staging buffer cannot hold goes through the accumulator's dtype and a second kernel.
    """
    is_direct = shape.output_itemsize == out.dtype.itemsize and can_store(
        config.tile, out.dtype, config.epilogue_subtile_count
    )
    accumulator_dtype = get_accumulator_dtype(a.dtype)
    if not is_direct and not can_store(config.tile, accumulator_dtype, config.epilogue_subtile_count):
        raise ValueError(f"{config} cannot store {out.dtype}: each epilogue subtile must be whole 128-byte boxes")
    output_shape = shape.batch_count, shape.m, shape.n
    planes = _view_as_planes(out) if is_direct else None
    # The planes are stored through their own parameter, so the expression needs only their dtype and the shape.
    stage = nullcontext(planes[:1, :1].broadcast_to(output_shape)) if planes else _stage_rows(plan, out, output_shape)
    with stage as rows:
        sums = rows if is_direct else plan.empty(rows.shape, accumulator_dtype)
        lowered = (epilogue if is_direct else Epilogue()).lower(a.dtype, sums)
        like_input = lowered.output_like_input and ensure_aligned(plan, lowered.output_like_input)

        def make_epilogue(config: Sm90Config) -> tuple[Sm90EpilogueParams, EpilogueFunctions]:
            box = 1, get_box_m(config.tile, config.split_k), BOX_BYTES // sums.dtype.itemsize
            method, output = _describe_planes(planes) if planes else _describe_rows(sums, box)
            params = Sm90EpilogueParams(
                expression=lowered.params,
                output=output,
                input_map=TiledMap(like_input, box) if like_input else NoTensorMap,
                has_input=int(like_input is not None),
                box_m=box[1],
            )
            return params, make_tma_epilogue(config.tile, lowered.spec, config.epilogue_subtile_count, method)

        ptx_types = get_mma_type(a.dtype), get_mma_type(b.dtype)
        launch_sm90_kernel(plan, shape, config, ptx_types, make_operands, make_epilogue, plan.is_constant(b))
        if not is_direct:
            plan_reduce(plan, sums[None], rows, epilogue)


def make_operand_maps(rows: range, box_rows: int, make_map: Callable[[int], TensorMap]) -> OperandMaps:
    """`make_map(row_count)` returns the operand's tensor map for boxes of that many rows."""
    tail_rows = len(rows) % box_rows
    return OperandMaps(
        full_map=make_map(box_rows) if rows.stop > tail_rows else NoTensorMap,
        tail_map=make_map(tail_rows) if tail_rows else NoTensorMap,
        box_rows=box_rows,
        tail_start=rows.stop - tail_rows,
        row_stop=rows.stop,
    )


def _view_as_planes(out: Tensor) -> Tensor | None:
    """Return `out` as (images, pixels, N), if the pixels are its contiguous axis."""
    planes = try_reshape(out, (out.shape[0], -1, out.shape[-1]))
    if not planes or out.buffer.aliases_input or min(planes.shape[1:]) == 1:
        return None
    fits_int32 = max(planes.shape[0] * planes.shape[1], abs(planes.byte_strides[2])) < 2**31
    return planes if planes.strides[1] == 1 and fits_int32 else None


def _describe_planes(planes: Tensor) -> tuple[StoreMethod, PlanarOutput]:
    return StoreMethod.PLANES, PlanarOutput(
        address=planes.address,
        image_stride_bytes=np.int64(planes.byte_strides[0]),
        column_stride_bytes=planes.byte_strides[2],
        pixel_count=make_fast_divmod(planes.shape[1]),
    )


def _describe_rows(rows: Tensor, box: tuple[int, int, int]) -> tuple[StoreMethod, TensorMap]:
    if rows.is_aligned and rows.shape[2] * rows.dtype.itemsize % ALIGNMENT == 0:
        return StoreMethod.TMA, TiledMap(rows, box)
    return StoreMethod.UNALIGNED_ROWS, NoTensorMap


@contextmanager
def _stage_rows(plan: Plan, out: Tensor, shape: tuple[int, int, int]) -> Iterator[Tensor]:
    """Yield `out` in `shape` with contiguous rows, or a workspace that is copied to it afterwards."""
    rows = try_reshape(out, shape)
    n = shape[2]
    if rows and (rows.strides[2] == 1 or n == 1) and not out.buffer.aliases_input:
        yield rows
    else:
        workspace = plan.empty((*out.shape[:-1], round_up(n, ALIGNMENT // out.dtype.itemsize)), out.dtype)
        yield workspace.reshape(*shape[:2], -1)[..., :n]
        plan_copy(plan, workspace[..., :n], out)
