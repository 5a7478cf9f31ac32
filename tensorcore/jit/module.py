"""The front end's result: LLVM IR and linked files, which can be stored and digested."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Self

#: The front end always targets the oldest supported GPU, so that one run of it serves every architecture.
FRONTEND_CAPABILITY = (7, 5)

_USER_INCLUDE = re.compile(r'#\s*include\s*(?![\s<"]*cuda_\w+\.h)')
_NUMBERED_SYMBOL = re.compile(r"\b_Z\w*B\d+v\d+\w*|\.const\.pickle(?:buf|data)\.\d+|; ModuleID = .*")


@dataclass(frozen=True)
class Module:
    """A kernel after the front end, independent of the architecture."""

    entry: str
    llvm_modules: list[str]
    linked_files: list[tuple[str, str]]  # the format, such as "cu", and the Latin-1 text of each
    options: dict[str, Any]
    cooperative: bool
    shared_bytes: int = 0  # of dynamic shared memory that the code declares
    captured_arrays: tuple[object, ...] = ()  # device arrays whose addresses are constants in the IR

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self) | {"captured_arrays": ()}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**json.loads(data))

    def compute_digest(self) -> str | None:
        """Digest the linker's input, or return None if that includes a user's header or a device address."""
        if self.captured_arrays or any(_USER_INCLUDE.search(text) for _, text in self.linked_files):
            return None
        # Renaming symbols consistently changes no code, and Numba numbers them by order of compilation and by address.
        symbol_names: dict[str, str] = {}
        text = _NUMBERED_SYMBOL.sub(
            lambda match: symbol_names.setdefault(match[0], f"symbol{len(symbol_names)}"), "\n".join(self.llvm_modules)
        )
        return hashlib.sha256(repr((text, self.linked_files, self.options, self.cooperative)).encode()).hexdigest()
