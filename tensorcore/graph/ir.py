"""The IR: an acyclic graph of immutable nodes, each of which is an operator's one result."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorcore.graph import operators
from tensorcore.graph.binary_operators import BinaryLayer, Signs
from tensorcore.graph.operators import Operator, require
from tensorcore.graph.packed_operators import CooperativeLayers, PackedLayer
from tensorcore.graph.sizes import BATCH, BatchSize, Shape, is_fixed, resolve_shape
from tensorcore.graph.structure import Structure, flatten_results, list_leaves
from tensorcore.kernels.elementwise import Instruction
from tensorcore.runtime.plan import Constant

MAX_BATCH_SIZE = 2**31 - 1


class UnsupportedOperationError(NotImplementedError):
    """A module uses an operation, or an argument of one, that a graph cannot express."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    """`name` identifies the layer in `explain`, `profile` and errors."""

    operator: Operator
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    name: str

    @property
    def array(self) -> np.ndarray | None:
        """The value of a constant."""
        return self.operator.constant.array if isinstance(self.operator, operators.Literal) else None


@dataclass(frozen=True, kw_only=True)
class Graph:
    """A function of `inputs`. `output_structure` nests the indices of `outputs` as a call returns them."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    output_dtypes: tuple[str, ...]
    output_structure: Structure
    # The batch sizes for which the graph is valid, if an input has the size `BATCH`.
    min_batch_size: int = 1
    max_batch_size: int = MAX_BATCH_SIZE
    example_batch_size: int = 1

    def __post_init__(self) -> None:
        require(self.inputs and self.outputs, "a graph needs an input and an output")
        input_nodes = {node for node in self.list_nodes() if isinstance(node.operator, operators.Input)}
        require(input_nodes == set(self.inputs), "the graph's inputs do not match the input nodes that it reads")
        sizes = {size for node in self.inputs for size in node.shape if isinstance(size, BatchSize)}
        require(sizes <= {BATCH}, f"the sizes of an input are integers or BATCH, not {sizes}")
        require(sizes or all(is_fixed(node.shape) for node in self.list_nodes()), "no input has the size BATCH")
        has_dtypes = len(self.output_dtypes) == len(self.outputs)
        require(
            has_dtypes and all(map(_can_store_output, self.outputs, self.output_dtypes)),
            f"each output is {', '.join(operators.FLOAT_DTYPE_NAMES)}, not {self.output_dtypes}",
        )
        is_complete = list_leaves(self.output_structure) == list(range(len(self.outputs)))
        require(is_complete, "the structure of the outputs does not match their count")
        require(1 <= self.min_batch_size <= self.example_batch_size <= self.max_batch_size, "invalid batch sizes")

    def list_nodes(self) -> list[Node]:
        """Return the inputs, and then every node that an output depends on, each after its own inputs."""
        return list_ancestors([*self.inputs, *self.outputs])

    def map_nodes(self, transform: Callable[[Node, tuple[Node, ...]], Node]) -> "Graph":
        """Return the graph with each node replaced by `transform(node, the replacements of its inputs)`."""
        replacements: dict[Node, Node] = {}
        for node in self.list_nodes():
            replacements[node] = transform(node, tuple(replacements[operand] for operand in node.inputs))
        return dataclasses.replace(
            self,
            inputs=tuple(replacements[node] for node in self.inputs),
            outputs=tuple(replacements[node] for node in self.outputs),
        )


def list_ancestors(nodes: Sequence[Node]) -> list[Node]:
    """Return `nodes` and every node that they depend on, each after its own inputs."""
    ordered: dict[Node, None] = {}
    stack = list(reversed(nodes))
    while stack:
        pending = next((node for node in stack[-1].inputs if node not in ordered), None)
        if pending:
            stack.append(pending)
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def _can_store_output(node: Node, dtype: str) -> bool:
    if _is_integer(node):
        return dtype == "int32" and not isinstance(node.operator, Signs)
    is_quantized = isinstance(node.operator, operators.Quantize) and node.operator.dtype == dtype
    return is_quantized or dtype in operators.FLOAT_DTYPE_NAMES


def _is_integer(node: Node) -> bool:
    """Return whether `node` holds packed signs, or the sums of a packed layer."""
    match node.operator:
        case operators.Input(dtype=dtype) | PackedLayer(result_dtype=dtype) | CooperativeLayers(result_dtype=dtype):
            return dtype == "int32"
        case operators.Literal(constant=constant):
            return constant.array.dtype == np.int32
    return isinstance(node.operator, Signs)


def _check_integer_inputs(operator: Operator, inputs: Sequence[Node]) -> None:
    """Packed signs do not have the layout that the kernels of other operators assume."""
    for index, node in enumerate(inputs):
        if isinstance(node.operator, Signs):
            require(isinstance(operator, BinaryLayer) and index == 0, "only a binary layer reads Signs")
        elif _is_integer(node):
            require(isinstance(operator, PackedLayer | CooperativeLayers), "only a packed layer reads int32")


def make_node(operator: Operator, *inputs: Node, name: str = "") -> Node:
    """Return the node of `operator`, or its input if it is an identity. Raise ValueError if it is invalid."""
    _check_integer_inputs(operator, inputs)
    shape = operator.infer_shape(*(node.shape for node in inputs))
    require(min(resolve_shape(shape, 1), default=1) > 0, f"a graph's tensors cannot be empty, as shape {shape} is")
    if isinstance(operator, operators.Permute) and list(operator.axes) == sorted(operator.axes):
        return inputs[0]
    keeps_values = isinstance(operator, operators.Reshape | operators.Slice | operators.Broadcast | operators.Concat)
    if keeps_values and shape == inputs[0].shape:
        return inputs[0]
    return Node(operator=operator, inputs=inputs, shape=shape, name=name)


def make_literal(value: ArrayLike, name: str = "") -> Node:
    return make_node(operators.Literal(constant=Constant(np.asarray(value, np.float32))), name=name)


def make_function_node(function: str, *inputs: Node, name: str = "") -> Node:
    """Return the node of one elementwise function."""
    instruction = Instruction(function=function, operands=tuple(range(len(inputs))))
    return make_node(operators.Elementwise(expression=(instruction,)), *inputs, name=name)


def get_function(node: Node) -> str | None:
    """Return the function of a node that `make_function_node` could have made."""
    if not isinstance(node.operator, operators.Elementwise):
        return None
    function, operands = node.operator.expression[0]
    return function if len(node.operator.expression) == 1 and operands == tuple(range(len(node.inputs))) else None


def update_node(node: Node, inputs: Sequence[Node], **attributes: Any) -> Node:
    """Return a node like `node`, with other inputs and attributes."""
    if tuple(inputs) == node.inputs and not attributes:
        return node
    return make_node(dataclasses.replace(node.operator, **attributes), *inputs, name=node.name)  # type: ignore[type-var]


def fix_node_batch_size(node: Node, inputs: Sequence[Node], batch_size: int) -> Node:
    """Return a node like `node`, for `inputs` that have one batch size."""
    has_shape = isinstance(node.operator, operators.Input | operators.Reshape | operators.Broadcast)
    return update_node(node, inputs, **({"shape": resolve_shape(node.shape, batch_size)} if has_shape else {}))


def resize_input(graph: Graph, shape: Shape) -> Graph:
    """Return the graph for another `shape` of its first input. Both graphs share their constants."""
    return graph.map_nodes(
        lambda node, inputs: update_node(node, inputs, **({"shape": shape} if node is graph.inputs[0] else {}))
    )


def replace_outputs(graph: Graph, outputs: Sequence[Node], dtypes: Sequence[str]) -> Graph:
    """Return the graph of a tuple of other nodes."""
    structure = flatten_results(tuple(outputs), [], Node)
    return dataclasses.replace(graph, outputs=tuple(outputs), output_dtypes=tuple(dtypes), output_structure=structure)


def are_graphs_equal(first: Graph, second: Graph) -> bool:
    """Return whether two graphs have the same operators, constants and edges."""
    pairs = list(zip(first.list_nodes(), second.list_nodes(), strict=False))
    counterparts = dict(pairs)

    def are_nodes_equal(node: Node, other: Node) -> bool:
        if node.array is not None and other.array is not None:
            return np.array_equal(node.array, other.array, equal_nan=True)
        return node.operator == other.operator and tuple(map(counterparts.get, node.inputs)) == other.inputs

    return (
        (first.output_structure, first.output_dtypes) == (second.output_structure, second.output_dtypes)
        and tuple(map(counterparts.get, first.outputs)) == second.outputs
        and all(are_nodes_equal(*pair) for pair in pairs)
    )
