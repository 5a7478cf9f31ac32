"""The simulated GPU as Numba's `Device` and `Context`."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from cuda.bindings import driver as binding
from numba.cuda.cudadrv.driver import Context, CudaAPIError, Device, MemoryInfo, _PendingDeallocs

from tensorcore.jit.simulated_driver import memory, occupancy
from tensorcore.jit.simulated_driver.limits import make_unsupported_error
from tensorcore.jit.simulated_driver.streams import SimulatedEvent, SimulatedStream
from tensorcore.jit.simulation_state import get_simulation
from tensorcore.target import DeviceProperties


class ComputeCapability(NamedTuple):
    major: int
    minor: int


class SimulatedDevice(Device):
    def __init__(self, gpu: DeviceProperties) -> None:
        self.gpu = gpu
        self.id = 0
        self.compute_capability = ComputeCapability(*gpu.capability)
        self.name = f"Simulated {gpu.name.upper()}"
        self.uuid = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, self.name)}"
        self.primary_context = SimulatedContext(self)

    def __getattr__(self, name: str) -> int:
        if not hasattr(binding.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"):
            raise AttributeError(name)
        attributes = occupancy.list_device_attributes(self.gpu)
        if name not in attributes:
            raise make_unsupported_error(f"the device attribute {name}")
        return attributes[name]

    def reset(self) -> None:
        """Memory is freed with its last reference."""


class _MemoryManager:
    """Has only Numba's queue of deallocations, which programs clear to release memory. Here it stays empty."""

    def __init__(self) -> None:
        self.deallocations = _PendingDeallocs()

    def __getattr__(self, name: str) -> NoReturn:
        raise make_unsupported_error(f"`{name}` of Numba's memory manager, or plugins such as RMM's")


class SimulatedContext(Context):
    def __init__(self, device: SimulatedDevice) -> None:
        self.device = device
        self.handle = binding.CUcontext(id(self))
        self.memory_manager = _MemoryManager()
        self.deallocations = self.memory_manager.deallocations
        self.extras: dict[object, object] = {}

    def prepare_for_use(self) -> None:
        """There is no memory manager to initialize."""

    def reset(self) -> None:
        """Memory is freed with its last reference."""

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        yield

    def get_memory_info(self) -> MemoryInfo:
        total_bytes = self.device.gpu.memory_bytes
        used_bytes = sum(allocation.size for allocation in memory.list_allocations() if allocation.context is self)
        return MemoryInfo(free=total_bytes - used_bytes, total=total_bytes)

    def memalloc(self, bytesize: int) -> memory.Allocation:
        if bytesize > self.device.gpu.memory_bytes:
            message = f"CUDA_ERROR_OUT_OF_MEMORY: {bytesize:,} bytes exceed the memory of {self.device.name}"
            raise CudaAPIError(binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, message)
        return memory.allocate(self, bytesize)

    def memallocmanaged(self, bytesize: int, attach_global: bool = True) -> memory.Allocation:
        return self.memalloc(bytesize)

    def memhostalloc(
        self, bytesize: int, mapped: bool = False, portable: bool = False, wc: bool = False
    ) -> memory.Allocation:
        return memory.allocate(None, bytesize)

    def mempin(self, owner: object, pointer: int, size: int, mapped: bool = False) -> memory.Allocation:
        return memory.Allocation(None, pointer, size, owner)

    def get_default_stream(self) -> SimulatedStream:
        return SimulatedStream(0)

    def get_legacy_default_stream(self) -> SimulatedStream:
        return SimulatedStream(binding.CU_STREAM_LEGACY)

    def get_per_thread_default_stream(self) -> SimulatedStream:
        return SimulatedStream(binding.CU_STREAM_PER_THREAD)

    def create_stream(self) -> SimulatedStream:
        return SimulatedStream()

    def create_external_stream(self, ptr: int) -> SimulatedStream:
        return SimulatedStream(int(super().create_external_stream(ptr).handle), external=True)

    def create_event(self, timing: bool = True) -> SimulatedEvent:
        return SimulatedEvent(has_timing=timing)

    def get_active_blocks_per_multiprocessor(
        self, func: Any, blocksize: int, memsize: int, flags: int | None = None
    ) -> int:
        return occupancy.get_resident_block_count(self.device.gpu, func.attrs, blocksize, memsize)

    def get_max_potential_block_size(
        self, func: Any, b2d_func: object, memsize: int, blocksizelimit: int, flags: int | None = None
    ) -> tuple[binding.CUresult, int]:
        return binding.CUresult.CUDA_SUCCESS, func.attrs.maxthreads

    def get_ipc_handle(self, *args: object) -> NoReturn:
        raise make_unsupported_error("sharing device memory between processes (IPC)")

    open_ipc_handle = get_ipc_handle

    def create_module_image(self, *args: object, **options: object) -> NoReturn:
        raise make_unsupported_error("loading a module through Numba's context: use `tc.load_kernel`")


_get_device = functools.cache(SimulatedDevice)


def get_current_device() -> SimulatedDevice:
    return _get_device(get_simulation().gpu)
