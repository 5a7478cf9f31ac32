"""NVIDIA's compiler libraries: which ones are installed, and whether they work together."""

import functools
import os
import re

from cuda.bindings import nvjitlink, nvvm
from cuda.pathfinder import load_nvidia_dynamic_lib

Version = tuple[int, int]

_EMPTY_MODULE = b"""target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""


class ToolchainError(RuntimeError):
    """The installed CUDA compiler libraries cannot build a kernel."""


@functools.cache
def describe_libraries() -> str:
    """Identify the library files for cache keys. NVVM reports the same version number in every CUDA release."""
    paths = [str(load_nvidia_dynamic_lib(name).abs_path) for name in ("nvvm", "nvrtc", "nvJitLink")]
    return repr([(os.path.realpath(path), os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in paths])


def get_toolchain_problem() -> str | None:
    """Return a one-line message with the fix if nvJitLink is too old for NVVM's output."""
    linker_version = tuple(nvjitlink.version())
    nvvm_version = _get_nvvm_version()
    if linker_version >= nvvm_version:
        return None
    linker_release = "{}.{}".format(*linker_version)
    nvvm_release = "{}.{}".format(*nvvm_version)
    package = "nvidia-nvjitlink-cu12" if nvvm_version[0] == 12 else "nvidia-nvjitlink"
    return (
        f"nvJitLink {linker_release} cannot link the output of NVVM {nvvm_release}; "
        f'run pip install "{package}>={nvvm_release},<{nvvm_version[0] + 1}"'
    )


@functools.cache
def _get_nvvm_version() -> Version:
    """Read NVVM's CUDA release from the header of the PTX that it writes."""
    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, _EMPTY_MODULE, len(_EMPTY_MODULE), "empty")
        nvvm.compile_program(program, 0, [])
        ptx = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, ptx)
    finally:
        nvvm.destroy_program(program)
    major, minor = re.findall(rb"release (\d+)\.(\d+)", ptx)[0]
    return int(major), int(minor)
