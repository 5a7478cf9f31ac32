"""A restricted unpickler for containers of uint8 NumPy arrays. It executes no code that the pickle names."""

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any

import numpy as np


class RecordedCall:
    """Replaces the NumPy callables that a pickled array names. It records their arguments and executes nothing."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return type(name, (RecordedCall,), {})
        if (module, name) == ("_codecs", "encode"):  # Python 3 serialises bytes this way in protocol 2.
            return lambda text, _encoding: text
        raise pickle.UnpicklingError(f"it references {module}.{name}, and only arrays are allowed")


def load_restricted_pickle(content: bytes) -> Any:
    """Unpickle `content`, with a `RecordedCall` for each array. Corrupt input can raise any exception."""
    # Validate the opcodes first, because the unpickler allocates whatever a length or a memo index specifies.
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if opcode.name.endswith("PUT") and int(argument or 0) > opcode_index + 1:
            raise pickle.UnpicklingError("a memo index is out of range")
    return _RestrictedUnpickler(io.BytesIO(content), encoding="latin1").load()


def rebuild_uint8_array(call: RecordedCall) -> np.ndarray:
    """Return the array that `call` would have constructed."""
    if call.state is None:  # protocol 5
        content, dtype, shape, order = call.arguments
    else:
        _, shape, dtype, is_fortran_order, content = call.state
        order = "F" if is_fortran_order else "C"
    if dtype.arguments[0] != "u1":
        raise ValueError("its array is not uint8")
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, np.uint8).reshape(shape, order=order)
