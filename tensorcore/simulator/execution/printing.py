"""`print` in a kernel: the only handler that runs in Python."""

from __future__ import annotations

import ctypes
import re
import struct
from types import SimpleNamespace
from typing import Any, Protocol

from tensorcore.simulator.execution.native import Register

_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh|h|ll|l|z)?([diuoxXcfFeEgGsp%])")
_REGISTER_POINTER = ctypes.POINTER(ctypes.c_int64)


class WarpContext(Protocol):
    def read_memory(self, warp_address: int, lane: int, address: int, size_bytes: int) -> bytes: ...

    def append_output(self, text: str) -> None: ...


# The context of each running warp, by the address of its struct.
WARP_CONTEXTS: dict[int, WarpContext] = {}


def read_string(context: WarpContext, warp_address: int, lane: int, address: int) -> str:
    text = bytearray()
    while (byte := context.read_memory(warp_address, lane, address + len(text), 1)) not in (b"", b"\0"):
        text += byte
    return text.decode(errors="replace")


def _format_output(context: WarpContext, warp_address: int, lane: int, template: int, arguments: int) -> str:
    """Format as C's printf does. `arguments` is the address of the packed values that `vprintf` takes."""

    def format_conversion(match: re.Match[str]) -> str:
        nonlocal arguments
        flags, length, conversion = match.groups()
        if conversion == "%":
            return conversion
        struct_format = (
            "d" if conversion in "fFeEgG" else "q" if conversion in "sp" or length in ("l", "ll", "z") else "i"
        )
        size_bytes = struct.calcsize(struct_format)
        arguments += -arguments % size_bytes + size_bytes
        data = context.read_memory(warp_address, lane, arguments - size_bytes, size_bytes).ljust(size_bytes, b"\0")
        (value,) = struct.unpack(struct_format.upper() if conversion in "uoxXp" else struct_format, data)
        if conversion == "s":
            value = read_string(context, warp_address, lane, value)
        return (
            f"{value:#x}"
            if conversion == "p"
            else f"%{flags}{conversion}" % (value & 0xFF if conversion == "c" else value)
        )

    return _CONVERSION.sub(format_conversion, read_string(context, warp_address, lane, template))


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _REGISTER_POINTER, _REGISTER_POINTER)
def _print_lanes(warp_address: int, mask: int, templates: Register, arguments: Register) -> int:
    context = WARP_CONTEXTS[warp_address]
    for lane in range(32):
        if (mask >> lane) & 1:
            context.append_output(_format_output(context, warp_address, lane, templates[lane], arguments[lane]))
    return 0


# Has the two attributes of a `Handler` that the assembler and the linker read.
vprintf_handler: Any = SimpleNamespace(
    parameter_types=["Warp", "int", "Register", "Register"], address=ctypes.cast(_print_lanes, ctypes.c_void_p).value
)
