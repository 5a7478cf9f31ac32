"""Length checks of register arrays, whose Numba type has no length.

After inlining and unrolling, the length of a local array or of a slice of it is a constant, so the guard of a valid
operand is folded away. A guard that remains declares a variable named after the error, with its own input as a prefix.
A constant input gives the token `.pred0_operand_d_of_...`, which the assembler rejects and quotes, under Numba's own
launcher too. A run-time input gives `.pred%r5_operand_d_of_...`, a valid declaration, and the guard traps instead.
(`llvm.is.constant` would be simpler, but NVVM lacks it up to CUDA 13.0.)
"""

import functools
import re
from collections.abc import Callable

from llvmlite import ir
from numba.cuda import nvvmutils

from tensorcore.jit.numba_compat import TypingError

_SUFFIX = "_operand_{}_of_{}_needs_{}_registers"
_FAILED_GUARD = re.compile(r"\.pred0" + _SUFFIX.format(r"(\w+?)", r"(\w+)", r"(\d+)"))


def emit_length_guard(
    builder: ir.IRBuilder, instruction: str, operand: str, expected_count: int, actual_count: ir.Value
) -> None:
    """Fail the build, or else trap at run time, if `actual_count` is below `expected_count`."""
    int32 = ir.IntType(32)
    is_short = builder.icmp_unsigned("<", actual_count, actual_count.type(expected_count))
    prefix = builder.select(is_short, int32(0), nvvmutils.call_sreg(builder, "laneid"))  # constant only if is_short is
    text = f"{{.reg .pred$1{_SUFFIX.format(operand, instruction, expected_count)};}} mov.b32 $0, 0;"
    declaration = ir.InlineAsm(ir.FunctionType(int32, [int32]), text, "=r,rn")
    # "convergent" stops LLVM from sinking or duplicating the call into a branch where `is_short` is known.
    token = builder.call(declaration, [prefix], attrs=("nounwind", "readnone", "convergent"))
    with builder.if_then(is_short):
        builder.asm(ir.FunctionType(ir.VoidType(), [int32]), "trap;", "r", [token], side_effect=True)


def report_failed_guards(link: Callable[..., bytes]) -> Callable[..., bytes]:
    """Wrap `link` to raise `TypingError` for a guard in the PTX that it returns or in the assembler's error."""

    @functools.wraps(link)
    def link_and_check(*args: object, **options: object) -> bytes:
        try:
            code = link(*args, **options)
        except Exception as error:
            _raise_if_guard_failed(str(error))
            raise
        _raise_if_guard_failed(code.decode("latin-1"))
        return code

    return link_and_check


def _raise_if_guard_failed(text: str) -> None:
    if match := _FAILED_GUARD.search(text):
        message = "operand `{}` of {} needs {} registers, but its array has fewer"
        raise TypingError(message.format(*match.groups())) from None
