"""Finds the GPUs, or reports why none is usable."""

import functools
import importlib.util
from typing import Any

from cuda.bindings import driver

from tensorcore.target import PORTABLE_CLUSTER_SIZE, DeviceProperties

MIN_CAPABILITY = (7, 5)


class NoGpuError(RuntimeError):
    """There is no GPU that the kernels can run on."""


class CudaError(RuntimeError):
    """A call to the driver failed."""


def check_status(result: tuple[Any, ...]) -> Any:
    """Return the values of a driver call after its status, or raise `CudaError` if the status is an error."""
    status, *values = result
    if status:
        raise CudaError(f"{status.name}: {driver.cuGetErrorString(status)[1].decode()}")
    return values[0] if len(values) == 1 else values


@functools.cache
def get_unavailable_reason() -> str | None:
    """Return a one-line message with the cause and the fix if no GPU can be used, and otherwise None."""
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        return "no NVIDIA driver was found; install one"
    if status:
        return f"the NVIDIA driver found no usable GPU ({status.name}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    driver_major = check_status(driver.cuDriverGetVersion()) // 1000
    required_major = driver.CUDA_VERSION // 1000
    if driver_major < required_major:
        fix = "update it" + ", or install the cu12 extra" * (driver_major == 12)
        return f"the NVIDIA driver supports CUDA {driver_major}, and these packages need CUDA {required_major}; {fix}"
    reasons = [
        get_unsupported_reason(query_device_properties(index))
        for index in range(check_status(driver.cuDeviceGetCount()))
    ]
    if all(reasons):
        return reasons[0]
    return None if importlib.util.find_spec("cupy") else "CuPy is missing; install the cu12 or cu13 extra"


def get_unsupported_reason(gpu: DeviceProperties) -> str | None:
    if gpu.capability >= MIN_CAPABILITY:
        return None
    return "{} has compute capability {}.{}; use a GPU with 7.5 (Turing) or later".format(gpu.name, *gpu.capability)


def raise_if_unavailable(reason: str | None) -> None:
    if reason:
        raise NoGpuError(f"{reason}, or run on the CPU inside `with tc.simulate():`")


@functools.cache
def query_device_properties(index: int) -> DeviceProperties:
    """Query GPU `index` without a context. `gpu.CudaDevice` lowers `max_cluster_size` on a small MIG slice."""
    device = check_status(driver.cuDeviceGet(index))

    def query_attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check_status(driver.cuDeviceGetAttribute(key, device)))

    return DeviceProperties(
        name=check_status(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(),
        capability=(query_attribute("COMPUTE_CAPABILITY_MAJOR"), query_attribute("COMPUTE_CAPABILITY_MINOR")),
        multiprocessor_count=query_attribute("MULTIPROCESSOR_COUNT"),
        max_shared_bytes=query_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        multiprocessor_shared_bytes=query_attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        memory_bytes=check_status(driver.cuDeviceTotalMem(device)),
        max_cluster_size=PORTABLE_CLUSTER_SIZE if query_attribute("CLUSTER_LAUNCH") else 1,
    )
