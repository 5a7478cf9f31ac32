"""Compiles CUDA C++ to PTX. It calls NVRTC directly, because cuda.core's `Program` needs a driver for that format."""

import functools
import os
import re
from typing import Any

import numpy as np
from cuda import pathfinder
from cuda.bindings import nvrtc
from numba import cuda

_INTEGER_TYPES = [f"{sign}int{width}_t" for sign in ("", "u") for width in (8, 16, 32, 64, "ptr")]
_INTEGER_HEADER = "#include <cuda/std/cstdint>\n" + "".join(f"using cuda::std::{name};\n" for name in _INTEGER_TYPES)
#: The libcu++ of CUDA 13.0 does not define these for NVRTC.
_FLOAT_HEADER = "#include <cuda/std/cfloat>\n" + "".join(
    f"#ifndef {prefix}_{name}\n#define {prefix}_{name} {float(value).hex()}{suffix}\n#endif\n"
    for prefix, suffix, limits in (("FLT", "f", np.finfo(np.float32)), ("DBL", "", np.finfo(np.float64)))
    for name, value in (("MAX", limits.max), ("MIN", limits.smallest_normal), ("EPSILON", limits.eps))
)
_C_HEADERS = {
    **dict.fromkeys(("assert", "math", "stddef", "stdio", "stdlib", "string"), ""),
    "float": _FLOAT_HEADER,
    "limits": "#include <cuda/std/climits>",
    "stdint": _INTEGER_HEADER,
}
#: NVRTC has no C library. It predefines what device code uses from some of these headers, and libcu++ has the rest.
_STANDARD_HEADERS = {
    header.encode(): text.encode() for name, text in _C_HEADERS.items() for header in (f"{name}.h", f"c{name}")
}


@functools.cache
def compile_kernel(source: str, name: str, file: str, architecture: str) -> tuple[str, str]:
    """Return the mangled name of the kernel `name`, and PTX whose line information calls the source `file`."""
    options = [f"--gpu-architecture={architecture.replace('sm', 'compute')}", "--generate-line-info"]
    options.append("--device-as-default-execution-space")  # cuda.h declares host functions.
    options += [f"--include-path={directory}" for directory in _list_include_directories()]
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(),
        file.encode(),
        len(_STANDARD_HEADERS),
        list(_STANDARD_HEADERS.values()),
        list(_STANDARD_HEADERS),
    )
    try:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _read_output(program, "ProgramLog") or status.name
            raise ValueError(f"cannot compile the kernel {name!r} for {architecture}:\n{log}")
        _, entry = nvrtc.nvrtcGetLoweredName(program, name.encode())
        ptx = _read_output(program, "PTX")
        return entry.decode(), re.sub(rf'"[^"\n]*{re.escape(file)}"', f'"{file}"', ptx)  # NVRTC prepends a directory.
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read_output(program: Any, output_name: str) -> str:
    _, size_bytes = getattr(nvrtc, f"nvrtcGet{output_name}Size")(program)
    output = bytearray(size_bytes)
    getattr(nvrtc, f"nvrtcGet{output_name}")(program, output)
    return output.rstrip(b"\0").decode(errors="replace")


def _list_include_directories() -> list[str]:
    """Return the toolkit's headers, and Numba's copies of cuda_fp16.h and the like."""
    _, major, _ = nvrtc.nvrtcVersion()
    directories = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "nvcc", "cccl")]
    return [*filter(None, directories), os.path.join(os.path.dirname(cuda.__file__), "include", str(major))]
