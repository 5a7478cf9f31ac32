"""A model as one safetensors file: its constants as tensors, and its graph as JSON in the metadata.

Loading looks operators up in a fixed table, checks every attribute against its annotation, and infers every shape
again. Nothing in a file is imported or evaluated.
"""

import dataclasses
import functools
import json
import types
import typing
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from tensorcore.graph import operators
from tensorcore.graph.ir import Graph, Node, make_node
from tensorcore.graph.operators import require
from tensorcore.graph.structure import Structure
from tensorcore.runtime.plan import Constant

FORMAT = "tensorcore graph"
VERSION = "1"
_HEADER_SIZE_BYTES = 8
_OPERATORS = {item.__name__: item for item in operators.Operator.__subclasses__()}


@dataclass(frozen=True, kw_only=True)
class _NodeRecord:
    """The tensor of a constant is named by the index of its node."""

    operator: str
    attributes: dict
    inputs: tuple[int, ...]
    name: str


@dataclass(frozen=True, kw_only=True)
class _ModelRecord:
    precision: str
    metadata: dict
    nodes: tuple[_NodeRecord, ...]
    input_count: int  # The inputs are the first nodes.
    outputs: tuple[int, ...]
    output_dtypes: tuple[str, ...]
    output_structure: Structure
    min_batch_size: int
    max_batch_size: int
    example_batch_size: int


def serialize_model(graph: Graph, precision: str, metadata: dict[str, Any]) -> bytes:
    indices = {node: index for index, node in enumerate(graph.list_nodes())}
    tensors = {str(index): node.array for node, index in indices.items() if node.array is not None}
    for node in indices:
        if isinstance(node.operator, operators.Int8Layer):
            weight_names = {str(indices[weight]) for weight in node.inputs[1:-1:3]} & tensors.keys()
            tensors.update({name: tensors[name].astype(np.int8) for name in weight_names})
    record = _ModelRecord(
        precision=precision,
        metadata=metadata,
        nodes=tuple(
            _NodeRecord(
                operator=type(node.operator).__name__,
                attributes=vars(node.operator) if node.array is None else {},
                inputs=tuple(indices[operand] for operand in node.inputs),
                name=node.name,
            )
            for node in indices
        ),
        input_count=len(graph.inputs),
        outputs=tuple(indices[node] for node in graph.outputs),
        output_dtypes=graph.output_dtypes,
        output_structure=graph.output_structure,
        min_batch_size=graph.min_batch_size,
        max_batch_size=graph.max_batch_size,
        example_batch_size=graph.example_batch_size,
    )
    text = json.dumps(record, default=_encode_value, separators=(",", ":"))
    header = {"format": FORMAT, "version": VERSION, "graph": text, "crc32": _compute_checksum(text, tensors)}
    return safetensors.numpy.save(tensors, header)


def deserialize_model(content: bytes, source: str) -> tuple[Graph, str, dict[str, Any]]:
    """Return the graph, the precision and the metadata. Raise ValueError, naming `source`, if anything is invalid."""
    try:
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError) as error:  # The latter means an unknown dtype.
        raise ValueError(f"{source} is truncated, corrupt or not a safetensors file: {error}") from error
    header_bytes = int.from_bytes(content[:_HEADER_SIZE_BYTES], "little")
    header = json.loads(content[_HEADER_SIZE_BYTES : _HEADER_SIZE_BYTES + header_bytes]).get("__metadata__") or {}
    require(header.get("format") == FORMAT, f"{source} has no graph: it was not written by a compiled model's `save`")
    require(
        header.get("version") == VERSION,
        f"{source} is version {header.get('version')} of the format: upgrade tensorcore to read it",
    )
    text = header.get("graph", "")
    require(
        header.get("crc32") == _compute_checksum(text, tensors), f"{source} is corrupt: its checksum does not match"
    )
    try:
        record = _decode_value(json.loads(text), _ModelRecord)
        return _build_graph(record, tensors), record.precision, record.metadata
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{source} has an invalid graph: {error}") from error


def _compute_checksum(text: str, tensors: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(text.encode())
    for name, array in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _build_graph(record: _ModelRecord, tensors: Mapping[str, np.ndarray]) -> Graph:
    nodes: list[Node] = []

    def get_node(index: int) -> Node:
        require(0 <= index < len(nodes), f"node {index} is used before it is defined")
        return nodes[index]

    for index, item in enumerate(record.nodes):
        require(item.operator in _OPERATORS, f"unknown operator {item.operator!r}")
        if _OPERATORS[item.operator] is operators.Literal:
            require(str(index) in tensors, f"the constant of node {index} is missing")
            array = tensors[str(index)]
            operator = operators.Literal(
                constant=Constant(array.astype(np.float32) if array.dtype == np.int8 else array)
            )
        else:
            operator = _decode_value(item.attributes, _OPERATORS[item.operator])
        nodes.append(make_node(operator, *map(get_node, item.inputs), name=item.name))
    return Graph(
        inputs=tuple(map(get_node, range(record.input_count))),
        outputs=tuple(map(get_node, record.outputs)),
        output_dtypes=record.output_dtypes,
        output_structure=record.output_structure,
        min_batch_size=record.min_batch_size,
        max_batch_size=record.max_batch_size,
        example_batch_size=record.example_batch_size,
    )


def _encode_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"a model's metadata must be JSON values, not {type(value).__name__}")


_get_field_types = functools.cache(typing.get_type_hints)


def _decode_value(value: Any, annotation: Any) -> Any:
    """Convert a JSON value to the type `annotation`, or raise TypeError."""
    if isinstance(annotation, typing.TypeAliasType):
        return _decode_value(value, annotation.__value__)
    arguments = typing.get_args(annotation)
    if isinstance(annotation, types.UnionType):
        return _decode_value(value, _select_union_member(value, arguments))
    if typing.get_origin(annotation) is tuple and type(value) is list:
        item_types = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(item_types) == len(value):
            return tuple(map(_decode_value, value, item_types))
    elif hasattr(annotation, "_fields"):
        return annotation(*_decode_value(value, tuple[*_get_field_types(annotation).values()]))  # type: ignore[misc]
    elif isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        field_types = _get_field_types(annotation)
        if type(value) is dict and value.keys() == field_types.keys():
            return annotation(**{name: _decode_value(item, field_types[name]) for name, item in value.items()})
    elif type(value) is annotation:
        return value
    raise TypeError(f"expected {getattr(annotation, '__name__', annotation)}, not {value!r:.80}")


def _select_union_member(value: Any, members: tuple[Any, ...]) -> Any:
    """Return the type of `value`, or the dataclass that has its keys, or else the first member."""
    for member in members:
        is_record = type(value) is dict and dataclasses.is_dataclass(member)
        if member is type(value) or (is_record and value.keys() == _get_field_types(member).keys()):
            return member
    return members[0]
