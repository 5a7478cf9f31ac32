"""Replaces the runs of supported nodes in a functional ATen graph with calls of compiled models."""

import logging
import operator
from typing import Any

import torch
from torch import fx

from tensorcore.graph.ir import Node, UnsupportedOperationError
from tensorcore.graph.model import CompiledModel
from tensorcore.graph.operators import FLOAT_DTYPE_NAMES, INPUT_DTYPE_NAMES
from tensorcore.graph.pytorch.aliasing import AliasAnalysis
from tensorcore.graph.pytorch.batch_size import SymbolTable
from tensorcore.graph.pytorch.importer import Importer, describe_node, get_dtype_name, is_assertion

logger = logging.getLogger("tensorcore")


class _Segment:
    """Supported nodes that become one model. `inputs` are the tensors that they read from other nodes."""

    def __init__(self, aliases: AliasAnalysis, constants: dict[fx.Node, Any]) -> None:
        self.importer = Importer(aliases, SymbolTable([], [], is_batch_fixed=True), constants)
        self.inputs: list[fx.Node] = []
        self.nodes: list[fx.Node] = []

    def try_add(self, node: fx.Node, constants: dict[fx.Node, Any]) -> str | None:
        """Add `node` and the nodes that unpack its results, or else return the reason why they are unsupported."""
        importer = self.importer
        members = [node, *(user for user in node.users if user.target is operator.getitem)]
        operands = [operand for operand in node.all_input_nodes if operand not in constants]
        examples = [item.meta.get("val") for item in (*operands, *members)]
        if len({example.device for example in examples if isinstance(example, torch.Tensor)}) > 1:
            return f"{describe_node(node)} has tensors on several devices"
        for operand in operands:
            if operand not in importer.values:
                example = operand.meta.get("val")
                if not _can_be_input(example):
                    return f"{describe_node(node)} reads {getattr(example, 'dtype', 'a value')} that is not supported"
                importer.add_input(operand)
                self.inputs.append(operand)
        try:
            for member in members:
                importer.import_node(member)
        except UnsupportedOperationError as error:
            for member in members:
                importer.values.pop(member, None)
            return str(error)
        if node not in importer.values:
            return f"{describe_node(node)} computes a number"
        if isinstance(importer.values[members[-1]], Node):
            self.nodes += members
        else:
            constants.update({member: importer.values[member] for member in members})
        return None


def partition_graph(graph: fx.Graph, constants: dict[fx.Node, Any], precision: str | None) -> None:
    """Rewrite `graph` in place. `constants` has the CPU tensor of each placeholder whose value the models may keep."""
    for node in list(filter(is_assertion, graph.nodes)):
        if any(isinstance(operand.meta.get("val"), torch.Tensor) for operand in node.all_input_nodes):
            graph.erase_node(node)
    aliases = AliasAnalysis(graph)
    # PyTorch makes the views that the caller receives, so that they still share memory.
    returned_views = {view for output in graph.output_node().all_input_nodes for view in aliases.list_views(output)}
    constants = dict(constants)
    segment = _Segment(aliases, constants)
    finished: list[tuple[_Segment, fx.Node]] = []
    for node in graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem and node not in returned_views:
            if not (reason := segment.try_add(node, constants)):
                continue
            logger.warning("Left to PyTorch: %s", reason)
        if node not in segment.nodes and any(operand in segment.nodes for operand in node.all_input_nodes):
            finished.append((segment, node))
            segment = _Segment(aliases, constants)
    for segment, consumer in reversed(finished):
        _replace_segment(graph, segment, consumer, precision)
    graph.eliminate_dead_code()


def _can_be_input(example: Any) -> bool:
    if not isinstance(example, torch.Tensor) or get_dtype_name(example.dtype) not in INPUT_DTYPE_NAMES:
        return False
    return example.layout == torch.strided and all(type(size) is int and size for size in example.shape)


def _replace_segment(graph: fx.Graph, segment: _Segment, consumer: fx.Node, precision: str | None) -> None:
    """Insert the model's call before `consumer`, the first other node that reads a result of the segment."""
    members = set(segment.nodes)
    outputs = [node for node in segment.nodes if not members.issuperset(node.users)]
    templates = [_make_template(node.meta["val"]) for node in outputs]
    dtype_names = [get_dtype_name(template.dtype) for template in templates]
    try:
        model_graph = segment.importer.builder.build(
            list(map(segment.importer.get_node, outputs)),
            [name if name in FLOAT_DTYPE_NAMES else "float32" for name in dtype_names],
        )
        model = CompiledModel(model_graph, precision or _select_precision(segment.nodes))
        model.explain()
    except ValueError as error:
        logger.warning("Left to PyTorch: %d operations before %s: %s", len(members), consumer.name, error)
        return

    def run_model(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return list(map(_match_template, model(*inputs), templates))

    with graph.inserting_before(consumer):
        call = graph.call_function(run_model, tuple(segment.inputs))
        for index, output in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, index))
            output.replace_all_uses_with(result, delete_user_cb=lambda user: user not in members)


def _select_precision(nodes: list[fx.Node]) -> str:
    """Return the precision in which PyTorch would compute the nodes, or fp32 if they differ."""
    results = [node.meta["val"] for node in nodes if node.target is not torch.ops.aten._to_copy.default]
    dtypes = {result.dtype for result in results if isinstance(result, torch.Tensor) and result.is_floating_point()}
    return "fp16" if dtypes == {torch.float16} else "bf16" if dtypes == {torch.bfloat16} else "fp32"


def _make_template(example: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor with no data, whose dtype and order of axes are those of `example`."""
    return torch.empty_like(torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta"))


def _match_template(result: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    """PyTorch's later `view` calls rely on the strides that it traced."""
    axes = zip(result.shape, result.stride(), template.stride(), strict=True)
    if result.dtype == template.dtype and all(size == 1 or stride == expected for size, stride, expected in axes):
        return result
    return torch.empty_like(template, device=result.device).copy_(result)
