"""A batch of matrices with any strides, as a kernel parameter."""

from typing import NamedTuple

import numpy as np

from tensorcore import ptx
from tensorcore.kernels.types import DeviceAddress, Int64
from tensorcore.runtime.tensor import Tensor


class StridedMatrices(NamedTuple):
    """Strides are in bytes."""

    address: DeviceAddress
    batch_stride: Int64
    row_stride: Int64
    column_stride: Int64


def make_strided_matrices(tensor: Tensor | None) -> StridedMatrices:
    """Describe a (batch, rows, columns) tensor, or none with a null address."""
    if tensor is None:
        return StridedMatrices(*np.zeros(4, np.int64))
    batch_stride, row_stride, column_stride = map(np.int64, tensor.byte_strides)
    return StridedMatrices(
        tensor.address, batch_stride=batch_stride, row_stride=row_stride, column_stride=column_stride
    )


@ptx.device
def get_element_address(matrices: StridedMatrices, batch: int, row: int, column: int) -> int:
    return (
        matrices.address + batch * matrices.batch_stride + row * matrices.row_stride + column * matrices.column_stride
    )
