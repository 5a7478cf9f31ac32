"""`tc.launch`: a user's own kernel on the arrays of any library, on the GPU or the simulator."""

import contextlib
from collections.abc import Callable
from typing import Any

from tensorcore.jit import numba_compat
from tensorcore.jit.source_kernel import SourceKernel
from tensorcore.runtime import source_arguments
from tensorcore.runtime.arguments import KernelArguments, bind_arguments, convert_argument
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Dimensions, Plan
from tensorcore.runtime.tensor import Tensor


def launch(
    kernel: numba_compat.Kernel | SourceKernel,
    grid: Dimensions,
    block: Dimensions,
    *args: Any,
    shared: int = 0,
    cluster: Dimensions | None = None,
    cooperative: bool = False,
) -> None:
    """Launch a `@cuda.jit` or loaded kernel on the caller's stream, with `shared` bytes of dynamic shared memory.

    The arguments are NumPy, CuPy, PyTorch or Numba arrays, `TensorMap`s, numbers and tuples of them. NumPy arrays
    are copied to the GPU and back. As in Numba, Python's `int` and `float` take 64 bits. A new
    value of a real number compiles and plans nothing.
    """
    inputs = _describe_arguments(kernel, args)
    sizes = [tuple(size) if isinstance(size, list) else size for size in (grid, block, cluster)]
    _launch_operation(
        inputs.operands, (kernel, *sizes, shared, cooperative, inputs.signature, tuple(inputs.is_writable))
    )
    for original, copy in inputs.read_only_copies:
        if (original != copy).any():
            raise ValueError(f"{kernel.__name__} wrote to a read-only array of {original.nbytes:,} bytes")


def make_plan_arguments(
    kernel: numba_compat.Kernel | SourceKernel, args: tuple[Any, ...], make_tensor: Callable[[Any], Tensor]
) -> Any:
    """Return the arguments of `launch` as `Plan.launch` takes them."""
    inputs = _describe_arguments(kernel, args)
    return _apply_declared_signature(kernel, bind_arguments(inputs.signature, map(make_tensor, inputs.operands)))


def _describe_arguments(kernel: object, args: tuple[Any, ...]) -> KernelArguments:
    if isinstance(kernel, numba_compat.Kernel):
        return KernelArguments(args)
    if isinstance(kernel, SourceKernel):
        return KernelArguments(source_arguments.convert_values(kernel, args))
    raise TypeError(f"expected the result of `tc.load_kernel` or a @cuda.jit kernel, not {type(kernel).__name__}")


def _apply_declared_signature(
    kernel: numba_compat.Kernel | SourceKernel, arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Convert the arguments to the first declared signature that accepts them, if the kernel has any."""
    if isinstance(kernel, SourceKernel):
        return source_arguments.lower_arguments(kernel, arguments)
    signatures = numba_compat.list_declared_signatures(kernel)
    for signature in signatures:
        if len(signature.args) == len(arguments):
            with contextlib.suppress(TypeError):
                return tuple(map(convert_argument, arguments, signature.args))
    if signatures:
        raise TypeError(f"the arguments fit no signature of {kernel.__name__}: {', '.join(map(str, signatures))}")
    return arguments


def _plan_launch(plan: Plan, *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, (kernel, grid, block, cluster, shared, cooperative, signature, writable) = arguments
    kernel_arguments = _apply_declared_signature(kernel, bind_arguments(signature, iter(tensors)))
    plan.launch(kernel, grid, block, *kernel_arguments, shared=shared, cluster=cluster, cooperative=cooperative)
    return tuple(tensor for tensor, is_writable in zip(tensors, writable, strict=True) if is_writable)


_launch_operation = Operation(_plan_launch)
