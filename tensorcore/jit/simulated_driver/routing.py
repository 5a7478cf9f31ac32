"""Sends Numba's calls to the simulated driver while the calling thread is in a simulation."""

import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba.cuda import dispatcher
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.cudadrv import devices, driver
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.memory_management import nrt

from tensorcore.jit.numba_compat import Kernel
from tensorcore.jit.simulated_driver import arguments, arrays, device, kernels, limits, streams
from tensorcore.jit.simulated_driver.driver import RoutedDriver
from tensorcore.jit.simulation_state import current_simulation

_install_lock = threading.Lock()


def install_routes() -> None:
    """Patch Numba, once. A process that never simulates does not call this."""
    with _install_lock:
        if type(driver.driver) is not RoutedDriver:
            _install_device_routes()
            _install_launch_routes()


def _install_device_routes() -> None:
    driver.driver.__class__ = RoutedDriver
    devices._DeviceList.lst = property(_make_route(devices._DeviceList.lst.fget, _list_devices))
    _add_route(devices._Runtime, "reset", lambda runtime: None)
    _add_route(nrt._Runtime, "allocate", _reject_nrt)
    DeviceNDArray.__new__ = staticmethod(_make_route(_allocate_object, arrays.make_device_array))


def _install_launch_routes() -> None:
    # A launch configuration holds a stream, so the two devices cannot share Numba's cache of them.
    _add_route(Kernel, "configure", functools.lru_cache(Kernel.configure.__wrapped__))
    _add_route(driver, "_to_core_stream", streams.convert_launch_stream)
    _add_route(Kernel, "call", functools.partial(kernels.call_dispatcher, Kernel.call))
    _add_route(dispatcher._Kernel, "launch", functools.partial(kernels.launch_overload, dispatcher._Kernel.launch))
    _add_route(CUDACodeLibrary, "get_cufunc", kernels.load_function)
    _add_route(dispatcher, "wrap_arg", arguments.wrap_argument)
    _add_route(dispatcher, "LaunchConfig", SimpleNamespace)
    _add_route(dispatcher, "launch", kernels.launch_function)


def _add_route(owner: object, name: str, simulated: Callable[..., Any]) -> None:
    setattr(owner, name, _make_route(getattr(owner, name), simulated))


def _make_route(real: Callable[..., Any], simulated: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real, updated=())
    def route_call(*args: object, **options: object) -> object:
        return (simulated if current_simulation.get() else real)(*args, **options)

    return route_call


def _list_devices(device_list: object) -> list[Any]:
    return [devices._DeviceContextManager(device.get_current_device())]


def _reject_nrt(*args: object, **options: object) -> None:
    raise limits.make_unsupported_error(limits.NRT_FEATURE)


def _allocate_object(object_type: type, *args: object, **options: object) -> object:
    return object.__new__(object_type)
