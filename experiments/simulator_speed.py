"""Time a shared-memory tiled GEMM of 128³ on our simulator, and on Numba's own (`NUMBA_ENABLE_CUDASIM`)."""

import os
import subprocess
import sys
import time

import numpy as np
from numba import cuda, float32

SIZE = 128
TILE_SIZE = 16


@cuda.jit
def tiled_matmul(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    a_tile = cuda.shared.array((TILE_SIZE, TILE_SIZE), float32)
    b_tile = cuda.shared.array((TILE_SIZE, TILE_SIZE), float32)
    column, row = cuda.grid(2)
    x = cuda.threadIdx.x
    y = cuda.threadIdx.y
    accumulator = float32(0)
    for k_start in range(0, a.shape[1], TILE_SIZE):
        a_tile[y, x] = a[row, k_start + x]
        b_tile[y, x] = b[k_start + y, column]
        cuda.syncthreads()
        for k in range(TILE_SIZE):
            accumulator += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    c[row, column] = accumulator


def time_launches(label: str, launch_count: int) -> None:
    """Print the minimum time of `launch_count` launches, each checked against NumPy."""
    a, b = np.random.default_rng(0).random((2, SIZE, SIZE), np.float32)
    times = []
    for _ in range(launch_count):
        c = np.zeros_like(a)
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        tiled_matmul[(SIZE // TILE_SIZE,) * 2, (TILE_SIZE, TILE_SIZE)](a, b, c)
        times.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
        np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    print("{:<24} {:8.3f} s {:8.3f} s of CPU".format(label, *min(times)), flush=True)


def main() -> None:
    if os.environ.get("NUMBA_ENABLE_CUDASIM"):
        time_launches("NUMBA_ENABLE_CUDASIM", 1)
        return
    import tensorcore as tc

    for label, check_races in (("with the race check", True), ("without it", False)):
        with tc.simulate(check_races=check_races):
            time_launches(label, 20)
    subprocess.run([sys.executable, __file__], env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}, check=True)


if __name__ == "__main__":
    main()
