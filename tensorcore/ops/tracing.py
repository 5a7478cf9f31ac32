"""Routes a public operation to its `torch.library` custom op while PyTorch traces the caller."""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast


def traceable[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate an operation that `custom_ops.py` defines under the same name."""
    name = function.__name__

    @functools.wraps(function)
    def call_operation(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling():
            from tensorcore.ops import custom_ops

            return custom_ops.call_custom_op(name, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, call_operation)
