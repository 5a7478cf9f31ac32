"""Converts the nodes of an ATen graph. PyTorch evaluates those that depend only on the weights, once."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tensorcore.graph.builder import GraphBuilder
from tensorcore.graph.ir import Node, UnsupportedOperationError, list_ancestors
from tensorcore.graph.operators import FLOAT_DTYPE_NAMES, INPUT_DTYPE_NAMES, Input, require
from tensorcore.graph.passes.step_functions import get_constant
from tensorcore.graph.pytorch import convert_arithmetic, convert_layers, convert_views  # noqa: F401 (They register.)
from tensorcore.graph.pytorch.aliasing import AliasAnalysis, is_mutating
from tensorcore.graph.pytorch.batch_size import SYMBOLIC_TYPES, SymbolTable
from tensorcore.graph.pytorch.registry import CONVERTERS, Call, Converter
from tensorcore.graph.pytorch.small_integers import is_small_integer
from tensorcore.graph.sizes import BatchSize, BatchSizeError, Shape

MODULE_PATH_ANNOTATION = "tensorcore_module_path"
#: Assertions about shapes and dtypes. `SymbolTable` checks those that involve the batch size.
_ASSERTIONS = ("aten::_assert_tensor_metadata", "aten::_assert_scalar", "aten::sym_constrain_range_for_size")
#: These read only the dtype of their second operand, so they keep a constant constant.
_CASTS_BY_EXAMPLE = ("aten::type_as", "aten::to.other")


class Importer:
    """`values` holds a node for each tensor that depends on the inputs, and a CPU tensor for each that does not."""

    def __init__(self, aliases: AliasAnalysis, symbols: SymbolTable, constants: dict[fx.Node, Any]) -> None:
        self.builder = GraphBuilder()
        self.values: dict[fx.Node, Any] = dict(constants)
        self._symbols = symbols
        self._aliases = aliases

    def add_input(self, node: fx.Node) -> None:
        tensor = node.meta["val"]
        if (dtype_name := get_dtype_name(tensor.dtype)) not in INPUT_DTYPE_NAMES:
            raise TypeError(
                f"input {node.name!r} is {dtype_name}, not one of {', '.join(INPUT_DTYPE_NAMES)}. Pass a mask as bool; "
                "for token indices, use `torch.compile(module, backend='tensorcore')`"
            )
        with self.builder.name_layer(node.name):
            self.values[node] = self.builder.add_input(self._get_shape(tensor), dtype_name)

    def import_node(self, node: fx.Node) -> None:
        """Raise `UnsupportedOperationError`, or `BatchSizeError` if the node needs a fixed batch size."""
        if isinstance(node.meta.get("val"), SYMBOLIC_TYPES) or is_assertion(node):
            return
        try:
            with self.builder.name_layer(get_module_path(node) or node.name):
                self.values[node] = self._compute_value(node)
        except BatchSizeError:
            raise
        except ValueError as error:
            if self._symbols.has_batch_size and not self._reads_inputs(node):  # PyTorch can then evaluate it.
                raise BatchSizeError(f"{describe_node(node)} needs a fixed batch size") from None
            raise UnsupportedOperationError(f"{describe_node(node)} is not supported: {error}") from None

    def get_node(self, node: fx.Node) -> Node:
        return self.builder.to_node(self._to_operand(self._get_value(node)))

    def _reads_inputs(self, node: fx.Node) -> bool:
        """Return whether the operands of `node` depend on the elements of an input, and not only on its shape."""
        operands = _list_leaves([self.values.get(operand) for operand in node.all_input_nodes])
        ancestors = list_ancestors([operand for operand in operands if isinstance(operand, Node)])
        return any(isinstance(ancestor.operator, Input) for ancestor in ancestors)

    def _compute_value(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((_list_positional_arguments(node), node.kwargs), self._get_value)
        if node.target is operator.getitem:
            results, index = args
            require(index < len(results) or not node.users, f"only its first result is computed, not result {index}")
            return results[index] if index < len(results) else None
        require(
            isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten",
            "it is not an ATen operation",
        )
        if get_operation_name(node) in _CASTS_BY_EXAMPLE and isinstance(args[0], torch.Tensor):
            return args[0].to(node.meta["val"].dtype)
        leaves = _list_leaves((args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        is_constant = not is_random and not any(isinstance(leaf, Node | BatchSize) for leaf in leaves)
        if is_mutating(node):
            require(not self._aliases.mutates_argument(node), "it modifies an input, a parameter or a buffer")
            live_values = _list_leaves([self.values.get(alias) for alias in self._aliases.list_live_aliases(node)])
            is_hidden = not any(isinstance(value, Node) for value in live_values) if is_constant else not live_values
            require(is_hidden, "it modifies a tensor that is also read through another view")
        if is_constant and node.target.overloadpacket is torch.ops.aten.squeeze:  # It keeps a traced batch size of 1.
            return args[0].reshape(self._get_shape(node.meta["val"]))
        if is_constant:
            args, kwargs = fx.node.map_aggregate((args, kwargs), _move_to_cpu)
            return node.target(*args, **kwargs)
        converter = find_converter(node.target)
        if converter is None:
            raise ValueError("no kernel computes it")
        return self._convert(node, converter)

    def _convert(self, node: fx.Node, converter: Converter) -> Any:
        example = node.meta["val"]
        first_example = example[0] if isinstance(example, tuple | list) else example
        dtype_names = INPUT_DTYPE_NAMES if converter.allows_integers else FLOAT_DTYPE_NAMES
        is_supported = get_dtype_name(first_example.dtype) in dtype_names or is_small_integer(node)
        require(is_supported, f"its result is {first_example.dtype}")
        operands = [operand.meta["val"] for operand in node.all_input_nodes]
        operand_dtypes = [operand.dtype for operand in operands if isinstance(operand, torch.Tensor)]
        call = Call(
            builder=self.builder,
            shape=self._get_shape(first_example),
            dtype=first_example.dtype,
            operand_dtype=next(iter(operand_dtypes), None),
        )
        result = converter.convert(
            call, *(self._get_argument(node, name, value) for name, value in _bind_arguments(node))
        )
        pairs = zip(result, example, strict=False) if isinstance(result, tuple | list) else [(result, example)]
        for value, expected in pairs:
            shape = self._get_shape(expected)
            require(tuple(value.shape) == shape, f"its result has shape {shape}, and the graph's has {value.shape}")
        return result

    def _get_argument(self, node: fx.Node, name: str, argument: Any) -> Any:
        """Once they are nodes, boolean tensors cannot be told from others, so those with a special meaning end here."""
        tensors = [item.meta["val"] for item in _list_leaves(argument) if isinstance(item, fx.Node)]
        is_mask = any(getattr(tensor, "dtype", None) in (torch.bool, torch.uint8) for tensor in tensors)
        require(not (is_mask and name == "indices"), "it indexes with a mask")
        if is_mask and name == "attn_mask":
            mask = self._to_operand(self._get_value(argument))
            if (array := get_constant(mask)) is not None:
                return self.builder.to_node(np.where(array, 0, -np.inf))
            return self.builder.apply("where", mask, 0, -torch.inf)
        return fx.node.map_arg(argument, lambda item: self._to_operand(self._get_value(item)))

    def _get_value(self, node: fx.Node) -> Any:
        if node in self.values:
            return self.values[node]
        require(
            isinstance(node.meta.get("val"), SYMBOLIC_TYPES), f"its argument {node.name} is not a tensor or a number"
        )
        return self._symbols.evaluate(node.meta["val"])

    def _to_operand(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        require(not value.is_complex() and value.layout == torch.strided, "it has a complex or a sparse constant")
        return self.builder.to_node(value.float().numpy())

    def _get_shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self._symbols.evaluate, tensor.shape))


def find_converter(target: torch._ops.OpOverload) -> Converter | None:
    name, _, overload = target.__name__.partition(".")
    functional_name = name.removesuffix("_") if target._schema.is_mutable else name
    return CONVERTERS.get(f"{functional_name}.{overload or 'default'}") if target.namespace == "aten" else None


def is_assertion(node: fx.Node) -> bool:
    return get_operation_name(node).startswith(_ASSERTIONS)


def list_live_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes that may have a side effect, and those that they or the results depend on."""
    live_nodes = set()
    for node in reversed(graph.nodes):
        is_aten = node.target is operator.getitem or get_operation_name(node).startswith("aten::")
        may_have_effect = not is_aten or is_mutating(node) or node.is_impure()
        if node in live_nodes or (may_have_effect and not is_assertion(node)):
            live_nodes.update([node, *node.all_input_nodes])
    return [node for node in graph.nodes if node in live_nodes]


def is_concatenated_empty(node: fx.Node) -> bool:
    """Return whether `node` is an empty view that only concatenations read, such as a prefix of zero tokens."""
    example = node.meta.get("val")
    is_empty = isinstance(example, torch.Tensor) and any(type(size) is int and size == 0 for size in example.shape)
    return is_empty and all(user.target is torch.ops.aten.cat.default for user in node.users)


def read_state(program: ExportedProgram) -> dict[fx.Node, Any]:
    """Return the value of each placeholder that is a parameter, a buffer or a constant, on the CPU."""
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    state = {**program.state_dict, **program.constants}
    return {
        placeholders[spec.arg.name]: state[spec.target].detach().cpu()
        for spec in program.graph_signature.input_specs
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
    }


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def get_operation_name(node: fx.Node) -> str:
    return (
        node.target.name() if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")
    )


def get_module_path(node: fx.Node) -> str:
    """Return the path of the innermost module that runs `node`, which is empty for the root."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return node.meta.get("custom", {}).get(MODULE_PATH_ANNOTATION, stack[-1][0] if stack else "")


def describe_node(node: fx.Node) -> str:
    if node.target is operator.getitem:
        node = node.args[0]
    path = get_module_path(node)
    return f"{get_operation_name(node).replace('::', '.')} in {f'module {path!r}' if path else 'the root module'}"


def _list_positional_arguments(node: fx.Node) -> tuple[Any, ...]:
    if node.target is not torch.ops.aten.cat.default:
        return node.args
    operands, *others = node.args
    return list(itertools.filterfalse(is_concatenated_empty, operands)), *others


def _bind_arguments(node: fx.Node) -> Iterable[tuple[str, Any]]:
    """Yield the name and the value of each argument of the schema."""
    arguments = _list_positional_arguments(node)
    for index, parameter in enumerate(node.target._schema.arguments):
        is_positional = index < len(arguments)
        yield (
            parameter.name,
            arguments[index] if is_positional else node.kwargs.get(parameter.name, parameter.default_value),
        )


def _list_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    fx.node.map_aggregate(value, leaves.append)
    return leaves


def _move_to_cpu(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) else value
