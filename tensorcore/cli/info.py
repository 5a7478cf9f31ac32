"""Show the GPUs, their kernel families, the package versions with installation hints, and the cache directories."""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

from tensorcore.data.files import get_download_directory

_INSTRUCTIONS_BY_KERNEL_ARCH = {"sm_90a": "wgmma and TMA", "sm_80": "mma.sync and cp.async", "sm_75": "WMMA"}
_CUDA_HINT = "install the extra cu13 (or cu12, for a driver older than 580)"
#: Each component, the distributions that provide it, and the hint to print if none is installed.
_COMPONENTS = {
    "tensorcore": (["tensorcore"], "not installed; running from a checkout"),
    "numba-cuda": (["numba-cuda"], "missing: pip install 'numba-cuda>=0.30.4'"),
    "NumPy": (["numpy"], "missing: pip install 'numpy<2.5'"),
    "CUDA compiler": (["nvidia-nvvm", "nvidia-cuda-nvcc-cu12"], f"not from pip; with no CUDA toolkit, {_CUDA_HINT}"),
    "CuPy": (["cupy-cuda13x", "cupy-cuda12x", "cupy"], f"missing: to use a GPU, {_CUDA_HINT}"),
    "nvJPEG": (["nvidia-nvjpeg", "nvidia-nvjpeg-cu12"], f"not from pip; to decode on the GPU, {_CUDA_HINT}"),
    "Pillow": (["Pillow"], "missing: pip install Pillow"),
    "PyTorch": (["torch"], "absent; the extra torch adds .pth files, training and the peers"),
    "scikit-image": (["scikit-image"], "absent; the extra demo adds the demo photos"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This subcommand has no arguments."""


def run_command(options: argparse.Namespace) -> None:
    for name, value in (*_describe_gpus(), *_describe_versions(), *_describe_directories()):
        print(f"{name:<15}{value}")


def get_version(component: str) -> str:
    """Return the installed version of `component`, a key of `_COMPONENTS`, or its installation hint."""
    names, hint = _COMPONENTS[component]
    return next((distribution.version for name in names for distribution in metadata.distributions(name=name)), hint)


def _describe_gpus() -> Iterator[tuple[str, str]]:
    from cuda.bindings import driver

    from tensorcore import target
    from tensorcore.runtime import device

    if reason := device.get_unavailable_reason():
        yield "GPU", f"none usable: {reason}"
        yield "", "the commands run on the simulator; in Python, use `with tc.simulate():`"
        return
    version = device.check_status(driver.cuDriverGetVersion())
    yield "driver", f"supports CUDA {version // 1000}.{version % 1000 // 10}"
    for index in range(device.check_status(driver.cuDeviceGetCount())):
        gpu = device.query_device_properties(index)
        capability = "{}.{}".format(*gpu.capability)
        yield f"cuda:{index}", f"{gpu.name}, compute capability {capability}, {gpu.memory_bytes / 2**30:.0f} GiB"
        if reason := device.get_unsupported_reason(gpu):
            yield "", reason
        else:
            kernel_arch = target.make_target(gpu, target.get_forced_kernel_arch()).kernel_arch
            override_note = ", forced by TENSORCORE_PATH" if target.get_forced_kernel_arch() else ""
            yield "", f"kernel family {kernel_arch} ({_INSTRUCTIONS_BY_KERNEL_ARCH[kernel_arch]}){override_note}"


def _describe_versions() -> Iterator[tuple[str, str]]:
    from tensorcore.jit import toolchain

    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for component in _COMPONENTS:
        yield component, get_version(component)
    if reason := toolchain.get_toolchain_problem():
        yield "toolchain", reason


def _describe_directories() -> Iterator[tuple[str, str]]:
    from tensorcore import cache

    cache_directory = cache.get_directory()
    file_sizes = [entry.stat().st_size for entry in cache_directory.glob("*") if entry.is_file()]
    usage = f"{len(file_sizes):,} files, {sum(file_sizes) / 1e6:,.0f} MB"
    yield "kernel cache", f"{cache_directory} ({usage}; safe to delete)"
    yield "data sets", str(get_download_directory())
