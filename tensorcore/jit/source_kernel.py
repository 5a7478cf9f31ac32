"""A kernel from PTX or CUDA C++ text."""

import hashlib
import linecache
import re

from tensorcore.jit import nvrtc, ptx_text
from tensorcore.jit.linker import OutputFormat
from tensorcore.jit.module import Module


class SourceKernel:
    """The result of `tc.load_kernel`. Its parameters are those that it has when compiled for `architecture`."""

    def __init__(self, source: str, name: str, architecture: str) -> None:
        self.__name__ = name
        self.source = source
        self.is_ptx = ptx_text.is_ptx(source)
        digest = hashlib.sha256(source.encode()).hexdigest()[:6]
        self.file = "<{}-{}.{}>".format(re.sub(r"\W+", "_", name), digest, "ptx" if self.is_ptx else "cu")
        linecache.cache[self.file] = (len(source), None, [f"{line}\n" for line in source.split("\n")], self.file)
        self.parameters = ptx_text.list_parameters(self._get_ptx(architecture)[1])

    def __repr__(self) -> str:
        return f"<{'PTX' if self.is_ptx else 'CUDA C++'} kernel {self.__name__}>"

    def make_module(self, architecture: str, output_format: OutputFormat) -> Module:
        entry, ptx = self._get_ptx(architecture)
        if output_format == "ptx":
            ptx = ptx_text.add_line_info(ptx, self.file)
        return Module(
            entry=entry,
            llvm_modules=[],
            linked_files=[("ptx", ptx.encode().decode("latin-1"))],
            options={},
            cooperative=False,
        )

    def _get_ptx(self, architecture: str) -> tuple[str, str]:
        """Return the kernel's symbol, and PTX that defines no other kernel."""
        if self.is_ptx:
            return self.__name__, ptx_text.extract_kernel(self.source, self.__name__)
        entry, ptx = nvrtc.compile_kernel(self.source, self.__name__, self.file, architecture)
        return entry, ptx_text.extract_kernel(ptx, entry)
