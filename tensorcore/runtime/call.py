"""One call's operands: their device and stream, and the ordering and copies that they need."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cuda.bindings import driver

from tensorcore.jit.simulated_driver.arrays import SimulatedArray
from tensorcore.jit.simulation_state import current_simulation
from tensorcore.runtime import arrays, device, gpu, interchange, lifetime, staging, streams
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.simulated_device import SimulatedDevice, get_simulated_device
from tensorcore.runtime.tensor import ALIGNMENT, Scalar, ScalarArgument, Tensor, get_byte_bounds

Device = gpu.CudaDevice | SimulatedDevice

_MAX_CACHED_BOUNDS_COUNT = 4096
_byte_bounds_by_layout_key: dict[Hashable, tuple[int, int]] = {}


class Call:
    """The first device array determines the GPU, the stream and the library of the results.

    It is on the path of many calls, so what the common case does not change is a class attribute.
    """

    backend: arrays.ArrayBackend = arrays.numpy_backend
    first_device_array: Any = None
    stream = streams.DEFAULT_STREAM
    is_simulated = False
    #: Whether `stage` must run: an operand is on the host, is on another stream or was imported.
    needs_staging = False
    #: Whether `stream` is a later operand's capturing stream, and so not the one on which `backend` allocates.
    is_redirected = False
    host_indices: tuple[int, ...] = ()
    other_streams: tuple[int, ...] = ()
    device_views: tuple[interchange.DeviceView, ...] = ()
    staged_buffers: Mapping[int, staging.HostBuffer] = {}
    device: Device

    def __init__(self, arguments: Sequence[Any], is_model: bool) -> None:
        self.arguments = arguments
        self.operands = arguments  # with each foreign array replaced by its view
        addresses = [0] * len(arguments)
        layout_keys: list[Hashable] = [None] * len(arguments)  # Calls with equal keys can share a plan.
        array_type = None
        first_gpu_index = -1
        for index, array in enumerate(arguments):
            if array is None:
                continue
            if type(array) is not array_type:
                if type(array) is ScalarArgument:
                    layout_keys[index] = array.dtype
                    addresses[index] = array.bits
                    continue
                backend = arrays.backends_by_type.get(type(array)) or arrays.get_backend(array)
                if backend is arrays.foreign_backend:
                    array = self._import_operand(index)
                    backend = arrays.get_backend(array)
                elif type(backend) is arrays.PyTorchBackend and current_simulation.get() and array.is_cpu:
                    self.backend = arrays.cpu_tensor_backend
                    array = arrays.cpu_tensor_backend.view_operand(array)
                    self.operands = [*self.operands[:index], array, *self.operands[index + 1 :]]
                    backend = arrays.numpy_backend
                array_type = type(array)
            layout_keys[index], addresses[index], device_index = backend.describe(array)
            if device_index is None:
                self.host_indices += (index,)
                self.needs_staging = True
            elif first_gpu_index < 0:
                first_gpu_index = device_index
                self.backend = backend
                self.first_device_array = array
                self.stream = backend.get_stream(array, device_index)
            elif device_index != first_gpu_index:
                raise ValueError(f"the arrays are on different devices: GPU {first_gpu_index} and GPU {device_index}")
            elif backend is not self.backend or backend.arrays_have_streams:
                self._add_stream(backend.get_stream(array, device_index))
        self.device_index = first_gpu_index
        self.addresses = addresses
        self.layout_keys = layout_keys
        if simulation := current_simulation.get():
            if self.device_index >= 0:
                raise TypeError("inside `tc.simulate()` arrays must be NumPy's, and one is on a GPU")
            check_races = not is_model if simulation.check_races is None else simulation.check_races
            self.is_simulated = True
            if SimulatedArray in map(type, arguments):
                self.backend = arrays.simulated_array_backend
            self.device = get_simulated_device(simulation.gpu, check_races)
            return
        if self.device_index < 0:
            device.raise_if_unavailable(device.get_unavailable_reason())
            self.backend = arrays.get_cupy_backend()
            self.device_index = arrays.get_current_device_index()
            self.stream = self.backend.get_stream(None, self.device_index)
        self.device = gpu.get_cuda_device(self.device_index)

    def relax_capture_mode(self) -> AbstractContextManager[None]:
        """Return `streams.relax_capture_mode()`, or a null context on the simulator, which has no driver."""
        return nullcontext() if self.is_simulated else streams.relax_capture_mode()

    def allocate(self, tensor: Tensor) -> tuple[Any, int]:
        return self.backend.allocate(tensor, self.device_index, self.first_device_array)

    def stage(self) -> None:
        """Order `stream` after the producers of all operands, and copy host arrays to the GPU."""
        if self.other_streams and not streams.is_capturing(self.stream):
            self._redirect_to_capturing_stream()
        dlpack_streams = {view.dlpack_stream for view in self.device_views if view.dlpack_stream is not None}
        for stream in (*self.other_streams, *dlpack_streams):
            streams.order_streams(stream, self.stream)
        staged_buffers: dict[int, staging.HostBuffer] = {}
        for index in self.host_indices:
            if self.is_simulated:
                buffer = staging.HostBuffer(self.operands[index])
            else:
                buffer = staging.DeviceBuffer(self.operands[index], self.allocate, self.stream)
            staged_buffers[index] = buffer
            self.addresses[index] = buffer.address
            self.layout_keys[index] = (self.layout_keys[index], buffer.layout, buffer.address % ALIGNMENT)
        self.staged_buffers = staged_buffers

    def make_tensors(self, plan: Plan) -> list[Any]:
        """Return the planner's argument for each operand: a `Tensor` of `plan`, a `Scalar` or None."""
        tensors: list[Tensor | Scalar | None] = []
        for index, operand in enumerate(self.operands):
            if isinstance(operand, ScalarArgument):
                tensors.append(plan.add_scalar(operand.dtype))
                continue
            buffer = plan.buffer(self.addresses[index] % ALIGNMENT)
            tensors.append(None if operand is None else Tensor(buffer, *self._get_layout(index)))
        return tensors

    def is_output_aliased(self) -> bool:
        """Return whether the address range of the last operand intersects that of another."""
        ranges = [
            self._get_address_range(index)
            for index, operand in enumerate(self.operands)
            if operand is not None and type(operand) is not ScalarArgument
        ]
        output_start, output_stop = ranges.pop()
        return any(output_start < stop and start < output_stop for start, stop in ranges)

    def finish(
        self, outputs: Sequence[Tensor], new_outputs: list[Tensor], new_arrays: list[Any], addresses: list[int]
    ) -> list[Any]:
        """Return the caller's array for each of `outputs`. `new_arrays` holds the allocations for `new_outputs`."""
        for stream in self.other_streams:
            streams.order_streams(self.stream, stream)
        if self.device_views and not streams.is_capturing(self.stream):
            lifetime.retain_until_complete(self.stream, self.device_views)
        if self.first_device_array is None and not self.is_simulated:
            new_arrays = [self._copy_to_host(tensor, addresses[tensor.buffer.index]) for tensor in new_outputs]
        if len(new_arrays) == len(outputs):
            return new_arrays
        results = dict(zip((tensor.buffer.index for tensor in new_outputs), new_arrays, strict=True))
        for index in {tensor.buffer.index for tensor in outputs} - results.keys():
            results[index] = self.arguments[index]
            if self.needs_staging:
                self._write_back(index)
        return [results[tensor.buffer.index] for tensor in outputs]

    def _import_operand(self, index: int) -> Any:
        view = interchange.import_array(self.arguments[index])
        self.operands = [*self.operands[:index], view, *self.operands[index + 1 :]]
        self.needs_staging = True
        if isinstance(view, interchange.DeviceView):
            self.device_views += (view,)
        return view

    def _add_stream(self, stream: int) -> None:
        if stream != self.stream and stream not in self.other_streams:
            self.other_streams += (stream,)
            self.needs_staging = True

    def _redirect_to_capturing_stream(self) -> None:
        """Run on an operand's capturing stream, if there is one, so that the graph contains this call."""
        capturing_stream = next(filter(streams.is_capturing, self.other_streams), None)
        if capturing_stream is not None:
            self.stream = capturing_stream
            self.other_streams = tuple(stream for stream in self.other_streams if stream != capturing_stream)
            self.is_redirected = True

    def _write_back(self, index: int) -> None:
        """Make what the kernels wrote to an operand visible to the library that owns it."""
        operand = self.operands[index]
        is_dlpack_view = isinstance(operand, interchange.DeviceView) and operand.dlpack_stream is not None
        if index in self.staged_buffers:
            self.staged_buffers[index].write_back()
        elif is_dlpack_view and not streams.is_capturing(self.stream):
            # DLPack gives a consumer no way to make the producer's stream wait.
            device.check_status(driver.cuStreamSynchronize(self.stream))

    def _copy_to_host(self, tensor: Tensor, address: int) -> Any:
        return arrays.copy_to_host(address, arrays.Layout(tensor.dtype, tensor.shape, tensor.strides), self.stream)

    def _get_layout(self, index: int) -> arrays.Layout:
        if index in self.staged_buffers:
            return self.staged_buffers[index].layout
        return arrays.get_backend(self.operands[index]).get_layout(self.operands[index])

    def _get_address_range(self, index: int) -> tuple[int, int]:
        layout_key = self.layout_keys[index]
        bounds = _byte_bounds_by_layout_key.get(layout_key)
        if bounds is None:
            if len(_byte_bounds_by_layout_key) >= _MAX_CACHED_BOUNDS_COUNT:
                _byte_bounds_by_layout_key.clear()
            dtype, shape, strides = self._get_layout(index)
            bounds = get_byte_bounds(shape, strides, dtype.itemsize)
            _byte_bounds_by_layout_key[layout_key] = bounds
        address = self.addresses[index]
        return address + bounds[0], address + bounds[1]
