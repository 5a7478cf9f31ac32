"""A plan that is compiled and loaded on one device, and the three ways to run it: direct, replayed and captured."""

import threading
import weakref
from typing import Any

from tensorcore.jit import compiler
from tensorcore.runtime import graphs, lifetime, streams
from tensorcore.runtime.arrays import ArrayBackend
from tensorcore.runtime.call import Call
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor

Allocation = tuple[Any, int]  # an array and its address
Binding = tuple[list[int], list[Any], Allocation | None]  # every buffer's address, the new results, and the workspace

_MIN_GRAPH_LAUNCH_COUNT = 3  # From this many launches on, replaying a graph takes the host less time.


class Program:
    """A plan, compiled and loaded on one device."""

    def __init__(self, plan: Plan, planner_result: Any, call: Call, is_model: bool) -> None:
        device = call.device
        self.is_model = is_model
        self.has_single_output = not isinstance(planner_result, tuple)
        self.outputs: tuple[Tensor, ...] = (planner_result,) if self.has_single_output else planner_result
        self.new_outputs = [tensor for tensor in self.outputs if tensor.buffer in plan.sizes]
        assert all(tensor.nbytes == plan.sizes[tensor.buffer] for tensor in self.new_outputs), "a result must be dense"
        self.returns_argument = len(self.new_outputs) < len(self.outputs)
        offsets, workspace_bytes = plan.pack_scratch([tensor.buffer for tensor in self.new_outputs])
        self.scratch_offsets = [(buffer.index, offset) for buffer, offset in offsets.items()]
        self.workspace_tensor = Tensor.bytes(workspace_bytes) if workspace_bytes else None
        compiler.compile_kernels(
            launch.make_compile_request(plan.target.architecture, device.output_format) for launch in plan.launches
        )
        self.launches: list[Any] = [device.prepare_launch(launch, plan.target) for launch in plan.launches]
        self.constants = list(plan.constants.values())
        self.constant_addresses = [
            device.upload_constant(plan.constants[buffer]) if buffer in plan.constants else 0
            for buffer in plan.buffers[len(call.addresses) :]
        ]
        # Constants are shared between streams, so no allocator orders their reuse after this program's launches.
        has_device_constants = self.constants and not call.is_simulated
        self.usage_tracker = lifetime.UsageTracker(self.constants) if has_device_constants else None
        self.uses_graph = not call.is_simulated and len(self.launches) >= (1 if is_model else _MIN_GRAPH_LAUNCH_COUNT)
        #: Whether `run_direct` applies: the program only allocates its results and launches its kernels.
        self.is_direct = not (
            call.is_simulated or is_model or self.uses_graph or self.constants or self.returns_argument
        )
        self.graph: graphs.Graph | None = None
        self.graph_stream = streams.DEFAULT_STREAM
        self.cached_workspace: list[Allocation] = []  # for a model, one allocation on `graph_stream`
        self.lock = threading.Lock()

    def bind(self, call: Call, workspace: Allocation | None = None) -> Binding:
        """Allocate the new outputs, and a workspace if none is passed. Return every buffer's address with them."""
        return self._allocate(call.addresses, call.backend, call.device_index, call.first_device_array, workspace)

    def run_direct(
        self, operand_addresses: list[int], backend: ArrayBackend, device_index: int, operand: Any, stream: int
    ) -> Any:
        """Run on operands that all belong to `backend` and to `stream`. `operand` is the first of them."""
        addresses, new_arrays, _workspace = self._allocate(operand_addresses, backend, device_index, operand, None)
        with self.lock:
            for launch in self.launches:
                launch.run(stream, addresses)
        return new_arrays[0] if self.has_single_output else tuple(new_arrays)

    def _allocate(
        self,
        operand_addresses: list[int],
        backend: ArrayBackend,
        device_index: int,
        operand: Any,
        workspace: Allocation | None,
    ) -> Binding:
        addresses = operand_addresses + self.constant_addresses
        new_arrays = []
        for tensor in self.new_outputs:
            array, addresses[tensor.buffer.index] = backend.allocate(tensor, device_index, operand)
            new_arrays.append(array)
        if self.workspace_tensor:
            workspace = workspace or backend.allocate(self.workspace_tensor, device_index, operand)
            for index, offset in self.scratch_offsets:
                addresses[index] = workspace[1] + offset
        return addresses, new_arrays, workspace

    def run(self, call: Call) -> Any:
        stream = call.stream
        if lifetime.release_queue and not call.is_simulated:
            lifetime.release_completed(stream)
        # Without any of these, a call is the same whether or not it is captured, and the driver query is saved.
        depends_on_capture = (
            self.uses_graph or self.constants or call.needs_staging or not call.backend.keeps_captured_memory
        )
        with self.lock:
            if depends_on_capture and streams.is_capturing(stream):
                addresses, new_arrays = self._capture_launches(call)
            else:
                if self.uses_graph and (self.graph is None or stream == self.graph_stream):
                    addresses, new_arrays = self._replay_graph(call)
                else:  # Launches of one graph are serialized, so other streams do not share it.
                    addresses, new_arrays, _workspace = self.bind(call)
                    for launch in self.launches:
                        launch.run(stream, addresses)
                if self.usage_tracker:
                    self.usage_tracker.record_use(stream)
        if call.needs_staging or self.returns_argument:
            new_arrays = call.finish(self.outputs, self.new_outputs, new_arrays, addresses)
        return new_arrays[0] if self.has_single_output else tuple(new_arrays)

    def _replay_graph(self, call: Call) -> tuple[list[int], list[Any]]:
        addresses, new_arrays, workspace = self.bind(call, *self.cached_workspace)
        if self.graph is None:
            self.graph = graphs.Graph(self.launches, addresses)
            self.graph_stream = call.stream
            if self.is_model and workspace:
                self.cached_workspace.append(workspace)
                weakref.finalize(self, _free_workspace, self.cached_workspace).atexit = False
        self.graph.launch(call.stream, addresses)
        return addresses, new_arrays

    def _capture_launches(self, call: Call) -> tuple[list[int], list[Any]]:
        """Add the launches to the caller's graph, and keep alive the memory that the caller does not own."""
        with streams.relax_capture_mode():  # A memory pool may have to call cudaMalloc.
            addresses, new_arrays, workspace = self.bind(call)
            for launch in self.launches:
                launch.run(call.stream, addresses)
            resources = [*self.constants, *call.device_views, *call.staged_buffers.values()]
            if call.is_redirected or not call.backend.keeps_captured_memory:
                resources += [new_arrays, workspace]
            if resources:
                lifetime.retain_with_graph(call.stream, resources)
        return addresses, new_arrays


def _free_workspace(cached_workspace: list[Allocation]) -> None:
    """Return a workspace to its pool, which reuses it only on its stream and so after the queued launches."""
    with streams.relax_capture_mode():  # An allocator without a pool calls cudaFree.
        cached_workspace.clear()
