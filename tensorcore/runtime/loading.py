"""`tc.load_kernel`: a kernel that was not written in Numba."""

from tensorcore.jit.source_kernel import SourceKernel
from tensorcore.runtime.inspection import resolve_target


def load_kernel(source: str, name: str) -> SourceKernel:
    """Load the kernel `name` from PTX or CUDA C++ text, for `tc.launch` on a GPU or the simulator.

    In C++, `name` may have a namespace and template arguments. The kernel gets an array as a pointer to its first
    element, None as a null pointer, a number in its parameter's type, and a NumPy record or a `TensorMap` by value.
    """
    if not isinstance(source, str):
        raise TypeError(f"source must be PTX or CUDA C++ text, not {type(source).__name__}")
    return SourceKernel(source, name, resolve_target(None).architecture)
