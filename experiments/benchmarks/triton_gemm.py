"""A plain Triton GEMM: one block a tile, masked loads, and one fixed configuration."""

import torch
import triton
import triton.language as tl

TILE_M = 128
TILE_N = 256
TILE_K = 64
GROUP_M = 8


@triton.jit
def _gemm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    tile_count_n = tl.cdiv(n, TILE_N)
    index = tl.program_id(0)
    i, j = tl.swizzle2d(index // tile_count_n, index % tile_count_n, tl.cdiv(m, TILE_M), tile_count_n, GROUP_M)
    rows = (i * TILE_M + tl.arange(0, TILE_M))[:, None]
    columns = (j * TILE_N + tl.arange(0, TILE_N))[None, :]
    accumulator = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k_start in range(0, k, TILE_K):
        depths = k_start + tl.arange(0, TILE_K)
        a_tile = tl.load(a + rows * k + depths[None, :], (rows < m) & (depths[None, :] < k), 0.0)
        b_tile = tl.load(b + depths[:, None] * n + columns, (depths[:, None] < k) & (columns < n), 0.0)
        accumulator = tl.dot(a_tile, b_tile, accumulator)
    tl.store(c + rows * n + columns, accumulator.to(c.dtype.element_ty), (rows < m) & (columns < n))


def run_gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply two contiguous matrices."""
    m, k = a.shape
    n = b.shape[1]
    c = a.new_empty(m, n)
    grid = (triton.cdiv(m, TILE_M) * triton.cdiv(n, TILE_N),)
    _gemm[grid](a, b, c, m, n, k, TILE_M, TILE_N, TILE_K, GROUP_M, num_warps=8, num_stages=3)
    return c
