"""The kernels of docs/tile.md against cuBLAS, Triton, Inductor and our own `mma` algorithm."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

import tensorcore as tc
from tensorcore import tile
from tensorcore.jit.numba_compat import Kernel

from .case import Case, CaseFactories, count_bytes, make_random, to_reference_dtype
from .manual import load_kernel

type TileShape = tuple[int, int, int]  # M, N and K
type Product = Callable[[Tensor, Tensor], Tensor]

THREAD_COUNT = 256
GEMM_TILE = (128, 256, 64)
MLP_TILE = (128, 128, 64)
LARGE_SHAPE = (4096, 4096, 4096)
RANDOM_SHAPE_COUNT = 10


def list_cases(rng: np.random.Generator) -> CaseFactories:
    """M, N and K of the random shapes are log-uniform from 512 to 8192. N is odd in every fifth."""
    cases: CaseFactories = {}
    for name in "gemm", "specialized_gemm":
        ours = partial(_run_manual_kernel, name, GEMM_TILE)
        cases[f"{name}, 4096³"] = partial(_make_gemm_case, LARGE_SHAPE, ours, {"cuBLAS": torch.matmul})
    cases["gemm, 4096³, sm_80"] = partial(_make_sm80_case, partial(_run_manual_kernel, "gemm", GEMM_TILE))
    cases["gated_mlp, 4096 × 4096 → 11008"] = partial(
        _make_mlp_case, partial(_run_manual_kernel, "gated_mlp", MLP_TILE)
    )
    for index in range(RANDOM_SHAPE_COUNT):
        m, n, k = (2 ** rng.uniform(9, 13, 3)).astype(int).tolist()
        shape = (m, n | 1 if index % 5 == 4 else n // 16 * 16, k // 16 * 16)
        ours = partial(_run_manual_kernel, "gemm", GEMM_TILE)
        cases["gemm, {}×{}×{}".format(*shape)] = partial(_make_gemm_case, shape, ours, {"Triton": _run_triton})
    return cases


def list_sweep_cases(rng: np.random.Generator) -> CaseFactories:
    """Other tiles, stage counts and options for the same kernels."""
    cases: CaseFactories = {}
    tile_shapes = (GEMM_TILE, (256, 128, 64))
    for name, shape, stages, cluster in itertools.product(("gemm", "specialized_gemm"), tile_shapes, (3, 4), (1, 2)):
        ours = partial(_run_manual_kernel, name, shape, stage_count=stages, cluster_size=cluster)
        case_name = f"{name}, tile {shape}, {stages} stages, cluster {cluster}"
        cases[case_name] = partial(_make_gemm_case, LARGE_SHAPE, ours, {"cuBLAS": torch.matmul})
    for shape, stages, warps in (GEMM_TILE, 3, 4), ((256, 128, 64), 3, 2), ((128, 256, 32), 4, 4), (GEMM_TILE, 2, 4):
        ours = partial(_run_manual_kernel, "gemm", shape, stage_count=stages, warp_count_n=warps)
        cases[f"gemm, sm_80, tile {shape}, {stages} stages"] = partial(_make_sm80_case, ours)
    for stages, cluster in itertools.product((3, 4), (1, 2)):
        ours = partial(_run_manual_kernel, "gated_mlp", MLP_TILE, stage_count=stages, cluster_size=cluster)
        cases[f"gated_mlp, {stages} stages, cluster {cluster}"] = partial(_make_mlp_case, ours)
    return cases


def _run_manual_kernel(name: str, tile_shape: TileShape, x: Tensor, *weights: Tensor, **options: int) -> Tensor:
    kernel: Kernel = load_kernel(name, **options)
    tile_m, tile_n, tile_k = tile_shape
    result = x.new_empty(x.shape[0], weights[0].shape[1])
    out = tile.TiledArray(result, (tile_m, tile_n))
    operands = [tile.TiledArray(x, (tile_m, tile_k))]
    operands += [tile.TiledArray(weight, (tile_k, tile_n), multicast=True) for weight in weights]
    tc.launch(kernel, tile.get_persistent_grid(kernel, out), THREAD_COUNT, *operands, out)
    return result


def _run_triton(a: Tensor, b: Tensor) -> Tensor:
    from .triton_gemm import run_gemm  # Only these cases need Triton.

    return run_gemm(a, b)


@contextmanager
def _force_sm80() -> Iterator[None]:
    previous = os.environ.get("TENSORCORE_PATH", "")
    os.environ["TENSORCORE_PATH"] = "sm_80"
    try:
        yield
    finally:
        os.environ["TENSORCORE_PATH"] = previous


def _make_gemm_case(shape: tuple[int, int, int], ours: Product, peers: dict[str, Product]) -> Case:
    m, n, k = shape
    a = make_random(m, k)
    b = make_random(k, n)
    return Case(
        ours=partial(ours, a, b),
        peers={name: partial(peer, a, b) for name, peer in peers.items()},
        expected=to_reference_dtype(a) @ to_reference_dtype(b),
        operation_count=2 * m * n * k,
        traffic_bytes=count_bytes(a, b) + m * n * a.element_size(),
    )


def _make_sm80_case(ours: Product) -> Case:
    peer = _force_sm80()(partial(tc.matmul, algorithm="mma"))
    return _make_gemm_case(LARGE_SHAPE, _force_sm80()(ours), {"tc.matmul, mma": peer})


def _compute_gated_mlp(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    return torch.nn.functional.silu(x @ w1) * (x @ w2)


def _make_mlp_case(ours: Callable[..., Tensor], shape: tuple[int, int, int] = (4096, 11008, 4096)) -> Case:
    m, n, k = shape
    operands = (make_random(m, k), make_random(k, n) / k**0.5, make_random(k, n) / k**0.5)
    return Case(
        ours=partial(ours, *operands),
        peers={"Inductor": partial(torch.compile(_compute_gated_mlp, dynamic=False), *operands)},
        expected=_compute_gated_mlp(*map(to_reference_dtype, operands)),
        operation_count=4 * m * n * k,
        traffic_bytes=count_bytes(*operands) + m * n * operands[0].element_size(),
    )
