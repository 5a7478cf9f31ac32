"""Print the simulator's CPU time with and without the race check, for several patterns of global memory access."""

import time
from collections.abc import Callable

import numpy as np
from numba import cuda

import tensorcore as tc

BLOCK_SIZE = 256
REPETITION_COUNT = 5


@cuda.jit
def add(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for index in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        out[index] = a[index] + b[index]


@cuda.jit
def scatter(indices: np.ndarray, out: np.ndarray) -> None:
    out[indices[cuda.grid(1)]] = cuda.threadIdx.x


def measure_cpu_seconds(launch: Callable[[], object], check_races: bool) -> float:
    with tc.simulate(check_races=check_races):
        start = time.process_time()
        launch()
        return time.process_time() - start


def main() -> None:
    a, b, out = np.ones((3, 1 << 24), np.float32)
    indices = np.random.default_rng(0).permutation(1 << 20).astype(np.int32)
    matrix = np.ones((256, 256), np.float16)
    launches: dict[str, Callable[[], object]] = {
        "`tc.matmul` of 256³ with `wgmma`": lambda: tc.matmul(matrix, matrix, algorithm="wgmma"),
        "`tc.matmul` of 256³ with `mma`": lambda: tc.matmul(matrix, matrix, algorithm="mma"),
        "`out = a + b`, 2²⁴ elements": lambda: add[out.size // BLOCK_SIZE, BLOCK_SIZE](a, b, out),
        "`out += a` in a grid-stride loop, 2²² elements": lambda: add[64, BLOCK_SIZE](out, a, out[: 1 << 22]),
        "a random scatter of 2²⁰ elements": lambda: scatter[indices.size // BLOCK_SIZE, BLOCK_SIZE](indices, out),
    }
    print("| Kernel | Check off | Check on |\n|---|---|---|")
    for label, launch in launches.items():
        times = [[measure_cpu_seconds(launch, is_on) for is_on in (False, True)] for _ in range(REPETITION_COUNT)]
        print("| {} | {:.3f} s | {:.3f} s |".format(label, *np.min(times, axis=0)), flush=True)


if __name__ == "__main__":
    main()
