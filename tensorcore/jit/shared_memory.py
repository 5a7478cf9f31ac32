"""Lays out the dynamic shared memory that a kernel and its device functions declare.

Numba lowers each function alone, so a declaration is a placeholder instruction, which gets its offset here.
"""

import json
import re
from typing import NamedTuple

from tensorcore.jit.numba_compat import TypingError

_PLACEHOLDER = re.compile(r"<shared ([0-9a-f]+)>")


class SharedAllocation(NamedTuple):
    size_bytes: int
    alignment: int  # a power of two
    description: str
    location: str
    max_shared_bytes: int  # of the GPU
    is_scratch: bool  # whether all declarations with this description and size share the memory

    def format_placeholder(self) -> str:
        """Return the text that stands for the allocation's offset in an instruction."""
        return f"<shared {json.dumps(self).encode().hex()}>"


def assign_offsets(kernel_name: str, llvm_modules: list[str]) -> tuple[list[str], int]:
    """Return the modules with offsets in place of placeholders, and the total bytes."""
    keys = []
    allocations: dict[object, SharedAllocation] = {}
    for index, payload in enumerate(_PLACEHOLDER.findall("\n".join(llvm_modules))):
        allocation = SharedAllocation(*json.loads(bytes.fromhex(payload)))
        keys.append((allocation.description, allocation.size_bytes) if allocation.is_scratch else index)
        allocations.setdefault(keys[-1], allocation)
    offsets = {}
    total_bytes = 0
    for key, allocation in sorted(allocations.items(), key=lambda item: -item[1].alignment):
        offsets[key] = total_bytes + -total_bytes % allocation.alignment
        total_bytes = offsets[key] + allocation.size_bytes
    if allocations and total_bytes > allocation.max_shared_bytes:
        rows = [f"{item.size_bytes:>9,}  {item.description}, at {item.location}" for item in allocations.values()]
        limit = f"{total_bytes:,} bytes of shared memory, and the limit is {allocation.max_shared_bytes:,}"
        raise TypingError("\n".join([f"{kernel_name} needs {limit}:", *rows]))
    ordered_offsets = (str(offsets[key]) for key in keys)
    return [_PLACEHOLDER.sub(lambda match: next(ordered_offsets), text) for text in llvm_modules], total_bytes
