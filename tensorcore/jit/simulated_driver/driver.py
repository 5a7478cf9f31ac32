"""What Numba's `driver` object does in a simulation."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as binding
from numba.cuda.cudadrv.driver import CudaAPIError, Driver

from tensorcore.jit.simulated_driver import memory, streams
from tensorcore.jit.simulated_driver.device import SimulatedDevice, get_current_device
from tensorcore.jit.simulated_driver.limits import make_unsupported_error
from tensorcore.jit.simulation_state import current_simulation

#: Only objects of a real GPU make these calls. The garbage collector can release one in any thread, at any time.
_REAL_CALLS = frozenset(
    {
        "cuEventDestroy",
        "cuInit",
        "cuLibraryUnload",
        "cuMemFree",
        "cuMemFreeHost",
        "cuMemHostUnregister",
        "cuStreamDestroy",
    }
)


class RoutedDriver(Driver):
    """The class of Numba's `driver` once a simulation has started."""

    def __getattribute__(self, name: str) -> Any:
        if current_simulation.get() is not None:
            if name in _SIMULATED_NAMES:
                return getattr(SimulatedDriver(self), name)
            if name.startswith("cu") and name not in _REAL_CALLS:
                raise make_unsupported_error(f"the driver call {name}")
        return super().__getattribute__(name)


class SimulatedDriver:
    """The calls that Numba makes directly, and not through a context. There is one device, and it is always current."""

    is_available = True
    initialization_error = None

    def __init__(self, real_driver: Driver) -> None:
        self._real_driver = real_driver

    def get_device(self, devnum: int = 0) -> SimulatedDevice:
        if devnum != 0:
            raise make_unsupported_error(f"more than one GPU, so there is no device {devnum}")
        return get_current_device()

    def list_devices(self) -> list[SimulatedDevice]:
        return [get_current_device()]

    def reset(self) -> None:
        """Leave the real devices as they are."""

    def cuDeviceGetCount(self) -> int:
        return 1

    def cuDriverGetVersion(self) -> int:
        return int(binding.CUDA_VERSION)

    def cuCtxGetDevice(self) -> int:
        return 0

    def cuCtxGetCurrent(self) -> binding.CUcontext:
        return get_current_device().primary_context.handle

    cuCtxPopCurrent = cuCtxGetCurrent

    def cuCtxPushCurrent(self, handle: binding.CUcontext) -> None:
        """The context is always current."""

    def cuCtxSynchronize(self) -> None:
        """There is no pending work, and no profiler."""

    cuProfilerStart = cuCtxSynchronize
    cuProfilerStop = cuCtxSynchronize

    def cuStreamSynchronize(self, handle: int) -> None:
        if handle not in streams.stream_handles:
            self._get_real_call("cuStreamSynchronize")(handle)

    def cuEventElapsedTime(self, start_handle: int, end_handle: int) -> float:
        return streams.get_elapsed_milliseconds(start_handle, end_handle)

    def cuMemGetAddressRange(self, address: int) -> tuple[int, int]:
        allocation = _get_allocation(address, 1)
        return allocation.address, allocation.size

    def cuMemcpyHtoD(self, destination: int, source: int, size_bytes: int, stream: object = 0) -> None:
        self._copy("cuMemcpyHtoD", destination, source, size_bytes, device_addresses=[destination])

    def cuMemcpyDtoH(self, destination: int, source: int, size_bytes: int, stream: object = 0) -> None:
        self._copy("cuMemcpyDtoH", destination, source, size_bytes, device_addresses=[source])

    def cuMemcpyDtoD(self, destination: int, source: int, size_bytes: int, stream: object = 0) -> None:
        self._copy("cuMemcpyDtoD", destination, source, size_bytes, device_addresses=[destination, source])

    def cuMemsetD8(self, address: int, value: int, size_bytes: int, stream: object = 0) -> None:
        if size_bytes:
            _get_allocation(address, size_bytes)
            ctypes.memset(int(address), value, size_bytes)

    cuMemcpyHtoDAsync = cuMemcpyHtoD
    cuMemcpyDtoHAsync = cuMemcpyDtoH
    cuMemcpyDtoDAsync = cuMemcpyDtoD
    cuMemsetD8Async = cuMemsetD8

    def _copy(self, name: str, destination: int, source: int, size_bytes: int, device_addresses: list[int]) -> None:
        """An array that was made on a real GPU before the simulation can still be copied to and from the host."""
        if not size_bytes:
            return
        is_simulated = any(memory.find_allocation(int(address)) for address in device_addresses)
        if not is_simulated and self._real_driver.pid is not None:
            self._get_real_call("cuCtxSynchronize")()
            self._get_real_call(name)(destination, source, size_bytes)
            return
        for address in device_addresses:
            _get_allocation(address, size_bytes)
        ctypes.memmove(int(destination), int(source), size_bytes)

    def _get_real_call(self, name: str) -> Callable[..., Any]:
        return self._real_driver._cuda_python_wrap_fn(name)


_SIMULATED_NAMES = frozenset(name for name in vars(SimulatedDriver) if not name.startswith("_"))


def _get_allocation(address: int, size_bytes: int) -> memory.Allocation:
    allocation = memory.find_allocation(int(address), size_bytes)
    if allocation is None:
        message = f"the {size_bytes:,} bytes at {int(address):#x} are not in an allocation of the simulated GPU"
        raise CudaAPIError(binding.CUresult.CUDA_ERROR_INVALID_VALUE, message)
    return allocation
