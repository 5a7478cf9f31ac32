import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tensorcore as tc
from tests.binary.reference import (
    assert_bits,
    broadcast_channels,
    max_pool,
    parametrize_algorithms,
    reference_conv2d,
    to_signs,
)
from tests.ops.images import integer_pairs, make_random_array

channel_counts = st.sampled_from([1, 33, 65, 257])


def make_thresholds(count, k):
    """Return thresholds of which many equal a sum or are 0.5 from one, and some are out of the sums' range."""
    values = np.round(make_random_array((count,), "f4") * k**0.5) / 2
    values[3::8] = np.inf
    values[5::16] = -np.inf
    values[6::16] = 3e9
    return values


@parametrize_algorithms
@settings(max_examples=8)
@given(m=st.integers(1, 70), n=st.integers(1, 70), k=st.integers(1, 1500))
@example(m=17, n=33, k=65)
@example(m=1, n=1, k=1)
@example(m=150, n=260, k=257)
def test_matmul(kernel_arch, algorithm, m, n, k):
    a = make_random_array((m, k), "f4")
    b = make_random_array((k, n), "f4", seed=1)
    result = tc.binary.matmul(a, tc.binary.pack(b, axis=0), algorithm=algorithm)
    assert result.dtype == np.int32 and np.array_equal(result, to_signs(a) @ to_signs(b))


def test_staged_epilogue_with_many_tiles_per_cta(two_sm_device):
    a = make_random_array((300, 1100), "f4")
    b = make_random_array((1100, 388), "f4", seed=1)
    assert np.array_equal(tc.binary.matmul(a, b), to_signs(a) @ to_signs(b))
    x = make_random_array((3, 33, 14, 13), "f4")
    weight = make_random_array((132, 33, 3, 3), "f4")
    assert np.array_equal(
        tc.binary.conv2d(x, weight, padding=1), reference_conv2d(to_signs(x), to_signs(weight), padding=(1, 1))
    )


@pytest.mark.exhaustive
def test_staged_epilogue_with_multicast_for_large_k_and_n(two_sm_device):
    a = make_random_array((130, 12000), "f4")
    b = make_random_array((2052, 12000), "f4", seed=1).T
    assert np.array_equal(tc.binary.matmul(a, b), to_signs(a).astype("f4") @ to_signs(b).astype("f4"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("k", [32767, 32768])
def test_sums_at_the_int16_limit(two_sm_device, k):
    a = tc.binary.pack(np.ones((1, k), "f4"))
    b = tc.binary.pack(np.ones((k, 1028), "f4"), axis=0)
    assert np.array_equal(tc.binary.matmul(a, b, algorithm="wgmma"), np.full((1, 1028), k))


@pytest.mark.gpu
@parametrize_algorithms
@pytest.mark.parametrize("m, n, k", [(1752, 4720, 584), (1752, 4100, 12000), (100, 130, 70000)])
def test_large_gemms(kernel_arch, algorithm, m, n, k):
    x = make_random_array((m, k), "f4")
    weight = make_random_array((n, k), "f4", seed=1)
    threshold = make_thresholds(n, k)
    sums = to_signs(x).astype("f4") @ to_signs(weight).astype("f4").T
    assert np.array_equal(tc.binary.matmul(x, weight.T, algorithm=algorithm), sums)
    assert_bits(tc.binary.linear(x, weight, threshold=threshold, algorithm=algorithm), sums - threshold)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("algorithm", ["auto", "mma", "popcount"])
def test_more_than_two_billion_sums(algorithm):
    cupy = pytest.importorskip("cupy")
    a = make_random_array((70000, 65), "f4")
    b = make_random_array((65, 31000), "f4")
    result = tc.binary.matmul(cupy.asarray(a), cupy.asarray(b), algorithm=algorithm)
    assert np.array_equal(result[-50:].get(), to_signs(a[-50:]) @ to_signs(b))


@pytest.mark.parametrize("m, n, k", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (20, 4, 0)])
def test_empty_gemms(default_device, m, n, k):
    assert np.array_equal(tc.binary.matmul(np.ones((m, k), "f4"), np.ones((k, n), "f4")), np.zeros((m, n)))


@parametrize_algorithms
@settings(max_examples=6)
@given(leading_shape=st.lists(st.integers(1, 6), max_size=2), n=channel_counts, k=channel_counts)
@example(leading_shape=[5, 7], n=130, k=1100)
def test_linear_with_a_threshold(kernel_arch, algorithm, leading_shape, n, k):
    x = make_random_array((*leading_shape, k), "f4")
    weight = make_random_array((n, k), "f4", 1)
    threshold = make_thresholds(n, k)
    bits = tc.binary.linear(tc.binary.pack(x), weight, threshold=threshold, algorithm=algorithm)
    assert_bits(bits, to_signs(x) @ to_signs(weight).T - threshold)


@parametrize_algorithms
@pytest.mark.parametrize("threshold, sign", [(33, 1), (33 + 1e-9, -1), (32.5, 1), (np.nan, -1), (-1e300, 1)])
def test_a_sum_at_the_threshold_is_plus_one(kernel_arch, algorithm, threshold, sign):
    bits = tc.binary.linear(np.ones((2, 33), "f4"), np.ones((3, 33), "f4"), threshold=threshold, algorithm=algorithm)
    assert_bits(bits, np.full((2, 3), sign))


@parametrize_algorithms
@settings(max_examples=10)
@given(
    channel_counts,
    integer_pairs(1, 4),
    integer_pairs(1, 3),
    integer_pairs(0, 4),
    integer_pairs(0, 7),
    st.sampled_from([1, 12, 37]),
)
def test_conv2d(kernel_arch, algorithm, channel_count, size, stride, padding, extra_size, filter_count):
    image_size = [max(1, n - 2 * p + extra) for n, p, extra in zip(size, padding, extra_size, strict=True)]
    x = make_random_array((2, channel_count, *image_size), "f4")
    weight = make_random_array((filter_count, channel_count, *size), "f4", seed=1)
    result = tc.binary.conv2d(x, weight, stride, padding, algorithm=algorithm)
    assert result.dtype == np.int32 and np.array_equal(
        result, reference_conv2d(to_signs(x), to_signs(weight), stride, padding)
    )


@parametrize_algorithms
@pytest.mark.parametrize("channel_count", [1, 33, 65, 257])
def test_padding_adds_nothing(kernel_arch, algorithm, channel_count):
    ones = np.ones((1, channel_count, 3, 3), "f4")
    result = tc.binary.conv2d(ones, ones, padding=1, algorithm=algorithm)
    assert np.array_equal(result[0, 0], channel_count * np.array([[4, 6, 4], [6, 9, 6], [4, 6, 4]]))


@parametrize_algorithms
@pytest.mark.parametrize("pool", [None, 2])
@pytest.mark.parametrize(
    "shape, filter_count, size, stride, padding",
    [
        ((2, 33, 9, 11), 130, (3, 3), (1, 1), (1, 1)),
        ((3, 1, 7, 6), 5, (3, 3), (1, 1), (4, 0)),
        ((2, 65, 9, 8), 33, (3, 3), (2, 1), (1, 1)),
        pytest.param((2, 257, 8, 17), 65, (2, 5), (1, 1), (1, 2), marks=pytest.mark.exhaustive),
        pytest.param((2, 128, 6, 6), 32, (1, 1), (1, 1), (0, 0), marks=pytest.mark.exhaustive),
        pytest.param((1, 1300, 6, 6), 32, (3, 3), (1, 1), (1, 1), marks=pytest.mark.exhaustive),
    ],
)
def test_conv2d_with_a_threshold(kernel_arch, algorithm, pool, shape, filter_count, size, stride, padding):
    x = make_random_array(shape, "f4")
    weight = make_random_array((filter_count, shape[1], *size), "f4", seed=1)
    threshold = make_thresholds(filter_count, weight[0].size)
    sums = reference_conv2d(to_signs(x), to_signs(weight), stride, padding)
    bits = tc.binary.conv2d(x, weight, stride, padding, threshold=threshold, pool=pool, algorithm=algorithm)
    assert_bits(bits, (max_pool(sums) if pool else sums) - broadcast_channels(threshold))


@parametrize_algorithms
def test_pool_without_a_threshold(kernel_arch, algorithm):
    x = make_random_array((2, 33, 7, 6), "f4")
    weight = make_random_array((5, 33, 3, 3), "f4")
    assert np.array_equal(
        tc.binary.conv2d(x, weight, pool=2, algorithm=algorithm),
        max_pool(reference_conv2d(to_signs(x), to_signs(weight))),
    )


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda ones: tc.binary.matmul(ones(2, 3), ones(4, 5)), "3 channels or columns, and the weights take 4"),
        (
            lambda ones: tc.binary.matmul(ones(2, 3), tc.binary.pack(ones(3, 3))),
            "b is packed along axis 1, and is summed over axis 0",
        ),
        (lambda ones: tc.binary.matmul(ones(2, 2, 3), ones(3, 5)), "two matrices"),
        (lambda ones: tc.binary.matmul(ones(2, 3), ones(3, 5), algorithm="xor"), "one of auto, popcount"),
        (lambda ones: tc.binary.matmul(ones(200000, 1), ones(1, 200000)), "at most 1,073,741,824 words"),
        (
            lambda ones: tc.binary.linear(ones(2, 3), ones(5, 3), threshold=ones(4)),
            r"shape \(4,\), and there are 5 outputs",
        ),
        (lambda ones: tc.binary.conv2d(ones(1, 3, 2, 2), ones(4, 3, 3, 3)), "does not fit"),
        (lambda ones: tc.binary.conv2d(ones(1, 3, 3, 3), ones(4, 3, 3, 3), pool=2), "2×2 pool does not fit"),
        (lambda ones: tc.binary.conv2d(ones(1, 3, 9, 9), ones(4, 3, 3, 3), pool=3), "pool must be"),
        (lambda ones: tc.binary.conv2d(ones(1, 3, 9, 9), ones(4, 3, 3, 3), stride=0), "stride must be at least 1"),
    ],
)
def test_errors_name_their_cause(default_device, call, message):
    with pytest.raises(ValueError, match=message):
        call(lambda *shape: np.ones(shape, "f4"))


@pytest.mark.parametrize("kernel_arch, algorithm", [("sm_80", "wgmma"), ("sm_75", "mma")], indirect=["kernel_arch"])
def test_an_algorithm_that_the_target_lacks_raises(kernel_arch, algorithm):
    with pytest.raises(ValueError, match=f"does not run on .* with the {kernel_arch} kernels"):
        tc.binary.matmul(np.ones((1, 1)), np.ones((1, 1)), algorithm=algorithm)
