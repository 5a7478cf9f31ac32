import gc
import resource

import numpy as np
import pytest

import tensorcore as tc


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_ten_thousand_calls_with_changing_shapes_leak_nothing():
    import cupy

    rng = np.random.default_rng(0)
    pool = cupy.get_default_memory_pool()
    matrix = cupy.asarray(rng.standard_normal((256, 256)), np.float16)

    def measure_memory_after(call_count):
        for m, n, k in rng.integers(1, 257, (call_count, 3)).tolist():
            tc.matmul(matrix[:m, :k], matrix[:n, :k].T)
        gc.collect()
        return pool.used_bytes(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    expected = tc.matmul(matrix, matrix.T).get()
    device_before, host_before = measure_memory_after(2000)
    device_after, host_after = measure_memory_after(8000)
    assert device_after == device_before
    assert host_after - host_before < 16 << 20
    np.testing.assert_array_equal(tc.matmul(matrix, matrix.T).get(), expected)
