"""Which arrays are accepted, how their layouts are read, and which are rejected."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from numba import cuda
from numba.cuda.cudadrv import driver as numba_driver

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tensorcore.runtime.arrays import get_backend, is_array, to_numpy
from tests.reference import make_small_integers
from tests.runtime.interop import DLPackArray, import_cuda_torch


def make_operands(dtype=np.float16):
    rng = np.random.default_rng(0)
    a = make_small_integers(rng, (24, 32), np.float32)
    b = make_small_integers(rng, (32, 16), np.float32)
    return a.astype(dtype), b.astype(dtype), (a @ b).astype(dtype)


@given(
    index=numpy_strategies.basic_indices((4, 5, 6), allow_newaxis=True),
    dtype=st.sampled_from([np.bool_, np.int8, np.float16, np.float32, np.complex128]),
)
def test_a_host_dlpack_view_is_imported_without_a_copy(index, dtype):
    expected = np.asarray(np.arange(120).reshape(4, 5, 6).astype(dtype)[index])
    actual = to_numpy(DLPackArray(expected))
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert np.shares_memory(actual, expected) or not expected.size


def test_an_imported_view_keeps_the_producers_memory_alive():
    array = np.arange(8.0)
    reference = weakref.ref(array)
    view = to_numpy(DLPackArray(array))
    del array
    gc.collect()
    assert reference() is not None
    del view
    gc.collect()
    assert reference() is None


def test_host_dlpack_operands_and_output(default_device):
    a, b, expected = make_operands()
    np.testing.assert_array_equal(tc.matmul(DLPackArray(a), DLPackArray(b)), expected, strict=True)
    actual = np.zeros_like(expected)
    output = DLPackArray(actual)
    assert tc.matmul(a, DLPackArray(b), out=output) is output
    np.testing.assert_array_equal(actual, expected)


def test_bfloat16_through_host_dlpack():
    torch = pytest.importorskip("torch")
    a, _, _ = make_operands(np.float32)
    actual = to_numpy(DLPackArray(torch.tensor(a).bfloat16().T))
    assert actual.dtype == bfloat16
    np.testing.assert_array_equal(actual.astype(np.float32), a.T)


def test_a_read_only_dlpack_output_is_rejected(default_device):
    a, b, expected = make_operands()
    expected.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        tc.matmul(a, b, out=DLPackArray(expected))


def test_a_jax_array_is_read_only():
    array = pytest.importorskip("jax.numpy").ones(4, bfloat16)
    assert get_backend(array).is_read_only(array)


def test_an_array_on_another_accelerator_is_rejected(default_device):
    array = SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0))
    with pytest.raises(TypeError, match="DLPack device type 10"):
        tc.matmul(array, array)


@pytest.mark.parametrize("value", [[[1.0]], SimpleNamespace(shape=(1, 1))])
def test_a_value_that_is_not_an_array_is_rejected(default_device, value):
    assert not is_array(value)
    with pytest.raises(TypeError, match=f"not {type(value).__name__}"):
        tc.matmul(value, value)


@pytest.mark.parametrize("masked_index", range(3))
def test_a_masked_array_is_rejected(default_device, masked_index):
    operands = list(make_operands())
    operands[masked_index] = np.ma.masked_less(operands[masked_index], 0)
    with pytest.raises(TypeError, match="masked arrays"):
        tc.matmul(operands[0], operands[1], out=operands[2])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda torch, x: torch.complex(x, x).conj(), "conjugate bit"),
        (lambda torch, x: torch.complex(x, x).conj().imag, "negative or conjugate bit"),
        (lambda torch, x: x.to_sparse(), "sparse_coo"),
        (lambda torch, x: x.to_sparse_csr(), "sparse_csr"),
        (lambda torch, x: torch.nested.nested_tensor([x, x[:1]]), "nested"),
        (lambda torch, x: torch.masked.masked_tensor(x, x > 0), "MaskedTensor"),
    ],
)
def test_a_tensor_whose_memory_does_not_hold_its_values_is_rejected(default_device, on_gpu, convert, message):
    torch = import_cuda_torch() if on_gpu else pytest.importorskip("torch")
    tensor = convert(torch, torch.ones(4, 4, device="cuda" if on_gpu else "cpu"))
    with pytest.raises((TypeError, ValueError), match=message):
        tc.matmul(tensor, tensor)


def test_a_parameter_is_treated_as_a_plain_tensor():
    torch = pytest.importorskip("torch")
    assert get_backend(torch.nn.Parameter(torch.ones(1))) is get_backend(torch.ones(1))


@pytest.mark.parametrize("dtype", [bfloat16, "datetime64[s]", np.float32])
def test_numba_finds_the_address_of_a_host_array(dtype):
    array = np.zeros((2, 3), dtype)
    assert numba_driver.host_pointer(array, readonly=True) == array.ctypes.data


@pytest.mark.gpu
def test_a_broadcast_numba_array_keeps_its_strides():
    a, b, expected = make_operands()
    broadcast = cuda.to_device(np.broadcast_to(a[0], a.shape))
    actual = tc.matmul(broadcast, cuda.to_device(b)).copy_to_host()
    np.testing.assert_array_equal(actual, np.broadcast_to(expected[0], expected.shape))
    np.testing.assert_array_equal(to_numpy(broadcast), np.broadcast_to(a[0], a.shape))


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["numba", "dlpack"])
def test_bfloat16_operands_give_a_bfloat16_result(protocol):
    a, b, expected = make_operands(bfloat16)
    if protocol == "numba":
        operands = [cuda.to_device(array) for array in (a, b)]
    else:
        torch = import_cuda_torch()
        operands = [DLPackArray(torch.tensor(array.astype(np.float32)).cuda().bfloat16()) for array in (a, b)]
    actual = tc.matmul(*operands).copy_to_host()
    assert actual.dtype == bfloat16
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.gpu
def test_strided_device_dlpack_operands():
    import cupy

    a, b, expected = make_operands()
    reversed_rows = DLPackArray(cupy.asarray(a)[::-1])
    actual = tc.matmul(reversed_rows, DLPackArray(cupy.asarray(b)[:, 1::2]))
    np.testing.assert_array_equal(actual.copy_to_host(), expected[::-1, 1::2])
    np.testing.assert_array_equal(to_numpy(reversed_rows), a[::-1])
