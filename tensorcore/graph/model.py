"""A compiled model, and `tc.load`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorcore.data.files import open_atomic_output
from tensorcore.dtypes import bfloat16
from tensorcore.graph import operators
from tensorcore.graph.explanation import Explanation, describe_layer
from tensorcore.graph.ir import Graph
from tensorcore.graph.lowering.planner import PlannedGraph, plan_graph
from tensorcore.graph.passes.batch_slicing import SliceLimits
from tensorcore.graph.passes.final_steps import fuse_final_steps
from tensorcore.graph.passes.pipeline import optimize_graph
from tensorcore.graph.passes.rewriting import rewrite_graph
from tensorcore.graph.passes.siblings import merge_sibling_layers
from tensorcore.graph.serialization import deserialize_model, serialize_model
from tensorcore.graph.sizes import resolve_shape
from tensorcore.graph.structure import unflatten_results
from tensorcore.runtime import arrays, inspection
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, get_dense_strides

#: The dtype of the weights and of the stored activations. Sums are always in fp32.
FLOAT_PRECISIONS = {"fp16": np.dtype(np.float16), "bf16": bfloat16, "fp32": np.dtype(np.float32)}
#: An int8 model's graph says which layers are quantized, and the others are in fp16.
PRECISIONS = FLOAT_PRECISIONS | {"int8": FLOAT_PRECISIONS["fp16"]}
#: The default of `slice_bytes`. The `slice-sweep` benchmark suite times the candidates.
DEFAULT_SLICE_BYTES: int | None = None


class CompiledModel:
    """A graph that runs as one plan. `metadata` is a dictionary of JSON values, which is saved with the model.

    With `slice_bytes`, layers with large activations run on slices of the batch that keep at most that much live.
    """

    def __init__(
        self,
        graph: Graph,
        precision: str = "fp16",
        metadata: dict[str, Any] | None = None,
        *,
        slice_bytes: int | None = DEFAULT_SLICE_BYTES,
    ) -> None:
        check_precision(precision, PRECISIONS)
        self.graph = graph
        self.precision = precision
        self.metadata = dict(metadata or {})
        dtype = PRECISIONS[precision]
        # These passes are not in `optimize_graph`, since int8 calibration needs the result of each plain layer.
        optimized_graph = merge_sibling_layers(rewrite_graph(optimize_graph(graph, dtype), [fuse_final_steps]))

        def plan_layers(plan: Plan, inputs: Sequence[Tensor]) -> PlannedGraph:
            return plan_graph(plan, optimized_graph, dtype, inputs, slice_limits=SliceLimits(live_bytes=slice_bytes))

        def plan_model(plan: Plan, *inputs: Tensor) -> tuple[Tensor, ...]:
            """It does not refer to the model, so that the model's GPU memory is freed without a garbage collection."""
            return plan_layers(plan, inputs).outputs

        self._plan_layers = plan_layers
        self._operation = Operation(plan_model, model=True)

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Any:
        """The module's results, as new arrays of the inputs' library. The first call with a shape compiles kernels."""
        if named_inputs:
            names = [node.name for node in self.graph.inputs[len(inputs) :]]
            if named_inputs.keys() != set(names):
                raise TypeError(f"the model's remaining inputs are {names}, not {list(named_inputs)}")
            inputs += tuple(named_inputs[name] for name in names)
        if len(inputs) != len(self.graph.inputs):
            raise TypeError(f"the model takes {len(self.graph.inputs)} arrays, not {len(inputs)}")
        return unflatten_results(self.graph.output_structure, self._operation(inputs))

    def explain(self, *inputs: Any, gpu: str | None = None) -> Explanation:
        """The fused layers and the kernels of each, for `inputs` or else the example's shapes. Nothing is compiled.

        `gpu` names a GPU as `simulate` does. The default is the current one, or an H100 where there is none.
        """
        plan = Plan(inspection.resolve_target(gpu))
        layouts = [arrays.get_backend(array).get_layout(array) for array in inputs] or self._list_example_layouts()
        tensors = [Tensor(plan.buffer(), *layout) for layout in layouts]
        planned = self._plan_layers(plan, tensors)
        _, workspace_bytes = plan.pack_scratch([tensor.buffer for tensor in planned.outputs])
        return Explanation(
            target=str(plan.target),
            precision=self.precision,
            layers=tuple(describe_layer(layer, self.precision) for layer in planned.layers),
            workspace_bytes=workspace_bytes,
        )

    def profile(self, *inputs: Any) -> list[tuple[str, float]]:
        """Each layer's name and its seconds on the GPU."""
        return self._operation.profile(inputs)

    def plan(self, plan: Plan, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Add the model's launches to a plan, and return its results in order."""
        return self._operation.planner(plan, *inputs)

    def save(self, path: str | Path) -> None:
        """Write the graph, its weights, the precision and `metadata` as one safetensors file, for `tc.load`."""
        content = serialize_model(self.graph, self.precision, self.metadata)
        with open_atomic_output(path) as file:
            file.write(content)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_bytes, (serialize_model(self.graph, self.precision, self.metadata), "the pickled model")

    def _list_example_layouts(self) -> list[arrays.Layout]:
        layouts = []
        for node in self.graph.inputs:
            assert isinstance(node.operator, operators.Input)
            shape = resolve_shape(node.shape, self.graph.example_batch_size)
            layouts.append(
                arrays.Layout(dtype=np.dtype(node.operator.dtype), shape=shape, strides=get_dense_strides(shape))
            )
        return layouts


def check_precision(precision: str, choices: Collection[str] = tuple(FLOAT_PRECISIONS)) -> None:
    if precision not in choices:
        raise ValueError(f"precision must be one of {', '.join(choices)}, not {precision!r}")


def load(path: str | Path) -> CompiledModel:
    """Read a model that `save` wrote. That needs no PyTorch, and executes nothing from the file."""
    return _load_bytes(Path(path).expanduser().read_bytes(), str(path))


def _load_bytes(content: bytes, source: str) -> CompiledModel:
    return CompiledModel(*deserialize_model(content, source))
