"""Makes `tensor.data`, which straight-through estimators often read, traceable by `torch.export`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_DATA = vars(torch.Tensor.__base__)["data"]


class _DataMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _DATA.__set__:
            raise ValueError(
                "it assigns to a tensor's `.data`. Write `x = f(x)` for `x.data = f(x.data)`, or use "
                "`tc.binary.from_torch` for a sequence of binary layers"
            )
        return args[0].detach() if function == _DATA.__get__ else function(*args, **(kwargs or {}))


@contextmanager
def detach_data_reads(module: torch.nn.Module) -> Iterator[None]:
    """The mode is active only in the module's `forward`, since the tracer's own code assigns to `.data` too."""
    mode_stack = ExitStack()

    def enter_mode(*_: object) -> None:
        mode_stack.enter_context(_DataMode())

    with (
        mode_stack,  # No hook runs after a KeyboardInterrupt.
        module.register_forward_pre_hook(enter_mode),
        module.register_forward_hook(lambda *_: mode_stack.close(), always_call=True),
    ):
        yield
