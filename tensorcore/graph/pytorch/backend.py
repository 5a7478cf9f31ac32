"""The `torch.compile` backend "tensorcore". What it leaves to PyTorch is logged to the logger "tensorcore"."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from tensorcore.graph.model import check_precision
from tensorcore.graph.pytorch.exporting import ExportError, decompose_program, export_module
from tensorcore.graph.pytorch.importer import MODULE_PATH_ANNOTATION, get_module_path, read_state
from tensorcore.graph.pytorch.partitioning import logger, partition_graph

_MAX_VARIANT_COUNT = 8


class _WeightSnapshot:
    """Detects changed weights by their bytes, since PyTorch's version counter misses a write through `.data`.

    It retains the weights' storage, so that their addresses are not reused.
    """

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        views_by_device: defaultdict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
        for weight in weights:
            storage = weight.untyped_storage()
            views_by_device[weight.device][storage.data_ptr()] = weight.new_empty(0, dtype=torch.uint8).set_(storage)
        self._views = [list(views.values()) for views in views_by_device.values()]
        self._copies = list(map(torch.cat, self._views))

    def is_current(self) -> bool:
        """A comparison waits for the GPU, which a CUDA graph capture does not allow."""
        return all(
            (copy.is_cuda and torch.cuda.is_current_stream_capturing()) or torch.equal(torch.cat(views), copy)
            for views, copy in zip(self._views, self._copies, strict=True)
        )


class _Variant(NamedTuple):
    """The graph for one set of shapes and weights."""

    run: Callable[..., Any]
    weights: _WeightSnapshot


def compile_graph_module(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The precision is the module's dtype, unless `options={"precision": ...}` gives another."""
    remaining_options = dict(options or {})
    precision = remaining_options.pop("precision", None)
    if remaining_options:
        raise ValueError(f"the tensorcore backend's only option is 'precision', not {', '.join(remaining_options)}")
    if precision is not None:
        check_precision(precision)
    return _CompiledGraph(module, example_inputs, precision).run


class _CompiledGraph:
    """Dynamo passes weights as arguments. They are folded as constants, and again whenever they change."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], precision: str | None) -> None:
        self._module = module
        self._precision = precision
        self._is_weight = [
            isinstance(example, torch.Tensor) and (isinstance(example, torch.nn.Parameter) or "_buffers_" in node.name)
            for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
        ]
        self._variants: OrderedDict[Hashable, _Variant] = OrderedDict()
        self._is_left_to_pytorch = False
        for node in module.graph.nodes:  # Dynamo's paths start with the name of a variable.
            node.meta.setdefault("custom", {})[MODULE_PATH_ANNOTATION] = get_module_path(node).partition(".")[2]

    def run(self, *arguments: Any) -> Any:
        if not self._is_left_to_pytorch:
            key = tuple(map(_describe_argument, arguments, self._is_weight))
            try:
                variant = self._variants.pop(key, None)
                if not (variant and variant.weights.is_current()):
                    variant = self._compile_variant(arguments)
            except ExportError as error:
                logger.warning("Left to PyTorch: a whole graph, because %s", error)
                self._is_left_to_pytorch = True
            else:
                self._variants[key] = variant
                if len(self._variants) > _MAX_VARIANT_COUNT:
                    self._variants.popitem(last=False)
                return variant.run(*(argument for argument in arguments if isinstance(argument, torch.Tensor)))
        return self._module(*arguments)

    def _compile_variant(self, arguments: Sequence[Any]) -> _Variant:
        """Dynamo compiles again when the grad mode or a `requires_grad` changes."""
        indices = [index for index, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
        if torch.is_grad_enabled() and any(arguments[index].requires_grad for index in indices):
            raise ExportError("it needs gradients: call the model under `torch.no_grad()`")
        tensors = [arguments[index].detach() for index in indices]
        program = decompose_program(export_module(_TensorArguments(self._module, arguments), tensors))
        if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
            raise ExportError("it modifies an input or a buffer, as in training mode")
        constants = read_state(program)
        placeholders = program.graph.find_nodes(op="placeholder")
        lifted = [constants[node].to(node.meta["val"].device) for node in placeholders if node in constants]
        weights = {
            node: tensor
            for node, tensor, index in zip(placeholders[len(lifted) :], tensors, indices, strict=True)
            if self._is_weight[index]
        }
        with torch.no_grad():
            partition_graph(
                program.graph, constants | {node: weight.cpu() for node, weight in weights.items()}, self._precision
            )
        partitioned = fx.GraphModule(program.graph_module, program.graph)
        return _Variant(run=lambda *inputs: partitioned(*lifted, *inputs), weights=_WeightSnapshot(weights.values()))


class _TensorArguments(torch.nn.Module):
    """Calls `module` with new tensors, and with the other values of `arguments`."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.module = module
        self.numbers = {index: value for index, value in enumerate(arguments) if not isinstance(value, torch.Tensor)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        arguments: list[Any] = list(tensors)
        for index, value in self.numbers.items():
            arguments.insert(index, value)
        with fx.traceback.preserve_node_meta():  # The trace inherits the module paths.
            return fx.Interpreter(self.module).run(*arguments)


def _describe_argument(argument: Any, is_weight: bool) -> Hashable:
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.data_ptr() if is_weight else None, argument.shape, argument.stride()
