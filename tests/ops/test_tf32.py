"""`precision="tf32"` rounds each operand to nearest, ties to even, on every architecture."""

import numpy as np
import pytest
from numba import cuda, int32, uint32

import tensorcore as tc
from tensorcore import ptx
from tensorcore.kernels.sm80.instructions import round_to_tf32
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.tensor import Im2colMap, TiledMap

on_tf32_archs = pytest.mark.parametrize("kernel_arch", ["sm_90a", "sm_80"], indirect=True)
on_sm90 = pytest.mark.parametrize("kernel_arch", ["sm_90a"], indirect=True)

# The sign, exponent and tf32 fraction of each class of input: with an even and an odd last bit, and before a carry.
HIGH_BITS = {
    "normal": (0x3F800000, 0x3F802000, 0x3FFFE000, 0x00800000),
    "subnormal": (0x00000000, 0x00002000, 0x00400000, 0x007FE000),
    "overflow": (0x7F000000, 0x7F7FA000, 0x7F7FC000, 0x7F7FE000),
    "infinity and NaN": (0x7F800000, 0x7F802000, 0x7FC00000, 0x7FFFE000),
}
LOW_BITS = 0, 1, 0x800, 0xFFF, 0x1000, 0x1001, 0x1800, 0x1FFF
EDGE_SHAPE = 8, 32
EDGE_BITS = np.array(
    [sign | high | low for group in HIGH_BITS.values() for sign in (0, 1 << 31) for high in group for low in LOW_BITS],
    np.uint32,
).reshape(EDGE_SHAPE)


def round_reference(values):
    """Round float32 values to multiples of their tf32 ulp, in float64."""
    with np.errstate(invalid="ignore", over="ignore"):
        values_fp64 = values.astype(np.float64)
        ulp = np.ldexp(1.0, np.maximum(np.frexp(values_fp64)[1] - 11, -136))
        return (np.rint(values_fp64 / ulp) * ulp).astype(np.float32)


def make_operand(shape):
    """Return random normal float32 values, half of them at or next to a tie."""
    rng = np.random.default_rng(0)
    bits = rng.standard_normal(shape, np.float32).view(np.uint32)
    near_ties = (bits & 0xFFFFE000) | rng.integers(0xFFF, 0x1002, shape, np.uint32)
    return np.where(rng.random(shape) < 0.5, near_ties, bits).view(np.float32)


@pytest.mark.parametrize(
    ("kernel_arch", "algorithm"),
    [
        ("sm_90a", "wgmma"),
        ("sm_80", "mma"),
        ("sm_80", "wmma"),
        pytest.param("sm_80", "wmma-ptx", marks=pytest.mark.exhaustive),
    ],
    indirect=["kernel_arch"],
)
def test_matmul_rounds_both_operands(kernel_arch, algorithm):
    values = make_operand((40, 40))
    identity = np.eye(40, dtype=np.float32)
    for a, b in (values, identity), (identity, values):
        np.testing.assert_array_equal(tc.matmul(a, b, algorithm=algorithm, precision="tf32"), round_reference(values))


@on_tf32_archs
def test_linear_rounds_neither_bias_nor_output(kernel_arch):
    values = make_operand((40, 40))
    bias = make_operand(40)
    actual = tc.linear(values, np.eye(40, dtype=np.float32), bias, precision="tf32")
    np.testing.assert_array_equal(actual, round_reference(values) + bias)


@on_tf32_archs
@pytest.mark.parametrize("algorithm", ["implicit", "im2col"])
def test_conv2d_rounds_images_and_filters(kernel_arch, algorithm):
    images = make_operand((1, 32, 5, 6))
    filters = np.zeros((32, 32, 3, 3), np.float32)
    filters[:, :, 1, 1] = np.eye(32) * (1 + 3 * 2**-11)  # a tie, which rounds up to 1 + 2^-9
    actual = tc.conv2d(images, filters, padding=1, algorithm=algorithm, precision="tf32")
    np.testing.assert_array_equal(actual, round_reference(images) * np.float32(1 + 2**-9))


@cuda.jit
def round_in_registers(bits):
    index = cuda.grid(1)
    bits[index] = round_to_tf32(int32(bits[index])) & 0xFFFFE000


def test_register_rounding_is_exact_for_all_low_bits(default_device):
    high_bits = np.array([sign | high for group in HIGH_BITS.values() for high in group for sign in (0, 1 << 31)])
    values = (high_bits[:, None] | np.arange(1 << 13)).astype(np.uint32).ravel().view(np.float32)
    actual = values.copy()
    is_subnormal = abs(values) < np.finfo(np.float32).smallest_normal
    tc.launch(round_in_registers, values.size // 256, 256, actual.view(np.uint32))
    np.testing.assert_array_equal(actual[~is_subnormal], round_reference(values[~is_subnormal]))
    assert abs(actual[is_subnormal].astype(float) - values[is_subnormal]).max() < 2**-136


@cuda.jit
def copy_box(tensor_map, is_im2col, out):
    destination = ptx.dynamic_shared()
    barrier = destination + out.size * 4
    ptx.mbarrier_init(barrier, 1)
    ptx.async_proxy_fence()
    ptx.mbarrier_expect(barrier, out.size * 4)
    if is_im2col:
        ptx.tma_load_im2col(destination, tensor_map, (0, 0, 0, 0), barrier, (0, 0))
    else:
        ptx.tma_load(destination, tensor_map, (0, 0), barrier)
    ptx.mbarrier_wait(barrier, 0)
    for index in range(out.size):
        out[index] = ptx.shared_pointer(destination, uint32)[index]


@Operation
def load_through_tf32_map(plan, values, mode):
    out = plan.empty((values.size,), np.uint32)
    options = {"swizzle": 0, "round_to_tf32": True}
    if mode == "im2col":
        pixel_count, channel_count = values.shape
        x = values.reshape(1, 2, -1, channel_count)
        tensor_map = Im2colMap(
            x, lower=(0, 0), upper=(0, 0), stride=(1, 1), pixels=pixel_count, channels=channel_count, **options
        )
    else:
        tensor_map = TiledMap(values, values.shape, **options)
    plan.launch(copy_box, 1, 1, tensor_map, int(mode == "im2col"), out, shared=values.nbytes + 8)
    return out


@on_sm90
@pytest.mark.parametrize("mode", ["tiled", "im2col"])
def test_tensor_map_rounds_to_nearest_even(kernel_arch, mode):
    values = EDGE_BITS.view(np.float32)
    actual = load_through_tf32_map((values,), mode).view(np.float32)
    np.testing.assert_array_equal(actual, round_reference(values).ravel())


@pytest.mark.gpu
@on_sm90
@pytest.mark.parametrize("mode", ["tiled", "im2col"])
def test_simulated_tensor_map_matches_gpu_bit_for_bit(kernel_arch, mode):
    gpu_bits = load_through_tf32_map((EDGE_BITS.view(np.float32),), mode)
    with tc.simulate("h100"):
        simulator_bits = load_through_tf32_map((EDGE_BITS.view(np.float32),), mode)
    classes = np.repeat(list(HIGH_BITS), EDGE_BITS.size // len(HIGH_BITS))
    differences = [
        f"{name}: input {source:08x}, GPU {expected:08x}, simulator {actual:08x}"
        for name, source, expected, actual in zip(classes, EDGE_BITS.flat, gpu_bits, simulator_bits, strict=True)
        if expected != actual
    ]
    print(*differences, sep="\n")
    assert not differences


def test_tensor_map_rounding_rejects_other_item_sizes():
    with tc.simulate("h100"), pytest.raises(Exception, match="round_to_tf32 needs items of 4 bytes, not 2"):
        load_through_tf32_map((np.zeros(EDGE_SHAPE, np.float16),), "tiled")
