"""Imports a module or an exported program as a graph, with the batch sizes for which it is the same function."""

import dataclasses
import functools
import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from tensorcore.graph.ir import Graph, UnsupportedOperationError, are_graphs_equal
from tensorcore.graph.operators import FLOAT_DTYPE_NAMES
from tensorcore.graph.pytorch.aliasing import AliasAnalysis
from tensorcore.graph.pytorch.attributes import RepeatedCall, discard_fake_tensors, watch_attributes
from tensorcore.graph.pytorch.batch_size import SymbolTable
from tensorcore.graph.pytorch.data_attribute import detach_data_reads
from tensorcore.graph.pytorch.decompositions import DECOMPOSITIONS
from tensorcore.graph.pytorch.importer import (
    Importer,
    find_converter,
    get_dtype_name,
    is_concatenated_empty,
    list_live_nodes,
    read_state,
)
from tensorcore.graph.sizes import BatchSizeError
from tensorcore.graph.structure import flatten_results
from tensorcore.runtime import arrays

type ExampleShapes = list[tuple[int, ...]]


class ExportError(ValueError):
    """`torch.export` cannot trace a module."""


def import_module(module: Any, examples: Sequence[Any]) -> Graph:
    """The graph has a variable batch size if the trace shows that the module allows one."""
    if isinstance(module, ExportedProgram):
        examples = examples or pytree.tree_leaves(module.example_inputs or ())
        shapes = [tuple(example.shape) for example in examples]
        try:
            return _import_program(module, shapes, is_batch_fixed=False)
        except BatchSizeError:
            return _import_program(module, shapes, is_batch_fixed=True)
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"compile takes an nn.Module, an ExportedProgram or a Graph, not {type(module).__name__}")
    if (path := next((path for path, submodule in module.named_modules() if submodule.training), None)) is not None:
        raise ValueError(f"{f'module {path!r}' if path else 'the module'} is in training mode: call `.eval()` first")
    if not examples:
        raise TypeError("a module needs example_inputs: an array or a tuple of arrays")
    if len(examples) == 1 and isinstance(examples[0], Mapping):
        examples = _order_keyword_examples(module, examples[0])
    inputs = [_make_trace_input(module, example) for example in examples]
    with watch_attributes(module) as changed_paths:
        graph = _import_for_most_batch_sizes(module, inputs)
    if changed_paths and _keeps_state(module, inputs):
        raise UnsupportedOperationError(
            f"the module's result depends on its previous call, which assigns {', '.join(sorted(changed_paths))}: "
            "pass that state as an input, and return it"
        )
    return graph


def _order_keyword_examples(module: torch.nn.Module, examples: Mapping[str, Any]) -> tuple[Any, ...]:
    arguments = inspect.signature(module.forward).bind(**examples)
    if arguments.kwargs:
        raise TypeError(f"the example inputs {', '.join(arguments.kwargs)} are not among `forward`'s first parameters")
    return arguments.args


def _keeps_state(module: torch.nn.Module, inputs: list[torch.Tensor]) -> bool:
    """Return whether a second call is another function than the first."""
    two_inputs = [torch.empty_like(tensor) for tensor in inputs * 2]
    first, second = (
        _import_with_fixed_batch(RepeatedCall(module, has_earlier_call), two_inputs, _get_batch_size(inputs))
        for has_earlier_call in (False, True)
    )
    return not are_graphs_equal(first, second)


def _get_batch_size(inputs: list[torch.Tensor]) -> int:
    return inputs[0].shape[0] if inputs[0].ndim else 1


def _import_for_most_batch_sizes(module: torch.nn.Module, inputs: list[torch.Tensor]) -> Graph:
    batch_size = _get_batch_size(inputs)
    import_fixed = functools.cache(functools.partial(_import_with_fixed_batch, module, inputs))
    try:
        program, graph = _import_with_variable_batch(module, inputs, max(batch_size, 2))
    except (ExportError, BatchSizeError):
        return import_fixed(batch_size)
    # PyTorch itself often assumes a batch size other than 1, so a second trace shows whether the module does.
    if graph.min_batch_size == 2:
        try:
            shapes = [tuple(tensor.shape) for tensor in _resize_batch(inputs, 1)]
            extrapolated = _import_program(program, shapes, is_batch_fixed=True, ignore_guards=True)
            if are_graphs_equal(extrapolated, import_fixed(1)):
                graph = dataclasses.replace(graph, min_batch_size=1)
        except (ValueError, UnsupportedOperationError):
            pass
    if batch_size < graph.min_batch_size:
        return import_fixed(batch_size)
    return dataclasses.replace(graph, example_batch_size=batch_size)


def export_module(module: torch.nn.Module, inputs: Sequence[Any], dynamic_shapes: Any = None) -> ExportedProgram:
    with _trace_for_inference(), detach_data_reads(module), discard_fake_tensors(module):
        return torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes, strict=False)


@contextmanager
def _trace_for_inference() -> Iterator[None]:
    """Unlike PyTorch's default, a trace records it when it assumes that a symbolic size is not 1."""
    try:
        with torch.no_grad(), symbolic_config.patch(backed_size_oblivious=True):
            yield
    except Exception as error:  # A trace runs the module's own code, which can raise anything.
        cause = str(error).strip().partition("\n")[0]
        location = _find_user_line(error)
        raise ExportError(f"torch.export cannot trace the module{location}: {type(error).__name__}: {cause}") from error


def _find_user_line(error: Exception) -> str:
    """Return " at FILE:LINE" for the innermost frame outside PyTorch, this package and contextlib, if there is one."""
    locations = [
        f" at {frame.f_code.co_filename}:{line_number}"
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "torch").partition(".")[0] not in ("torch", "tensorcore", "contextlib")
    ]
    return locations[-1] if locations else ""


def decompose_program(program: ExportedProgram) -> ExportedProgram:
    """Return the program with no in-place operations, and with PyTorch's decomposition of each unsupported one."""
    table = torch.export.default_decompositions()
    for operation in list(table.keys()):
        if find_converter(operation):
            del table[operation]
    table.update(DECOMPOSITIONS)
    with _trace_for_inference():
        return program.run_decompositions(table)


def _make_trace_input(module: torch.nn.Module, example: Any) -> torch.Tensor:
    """Return a tensor of the shape of `example`, with the module's device and floating-point type."""
    if example is None or isinstance(example, Mapping | Sequence | int | float):
        raise TypeError(
            f"each example input must be one array, not a {type(example).__name__}: wrap the module in one whose "
            "`forward` takes only arrays"
        )
    if isinstance(example, torch.Tensor):
        dtype = example.dtype
    else:
        dtype = getattr(torch, arrays.get_backend(example).get_layout(example).dtype.name)
    weights = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
    if dtype.is_floating_point and len(weight_dtypes := {tensor.dtype for tensor in weights}) == 1:
        dtype = weight_dtypes.pop()
    device = weights[0].device if weights else example.device if isinstance(example, torch.Tensor) else "cpu"
    return torch.empty(tuple(example.shape), dtype=dtype, device=device)


def _resize_batch(inputs: list[torch.Tensor], batch_size: int) -> list[torch.Tensor]:
    return [
        tensor.new_empty(batch_size, *tensor.shape[1:]) if _is_batched(tensor, inputs) else tensor for tensor in inputs
    ]


def _is_batched(tensor: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
    return bool(tensor.ndim and tensor.shape[:1] == inputs[0].shape[:1])


def _import_with_fixed_batch(module: torch.nn.Module, inputs: list[torch.Tensor], batch_size: int) -> Graph:
    resized = _resize_batch(inputs, batch_size)
    return _import_program(export_module(module, resized), [tuple(x.shape) for x in resized], is_batch_fixed=True)


def _import_with_variable_batch(
    module: torch.nn.Module, inputs: list[torch.Tensor], batch_size: int
) -> tuple[ExportedProgram, Graph]:
    resized = _resize_batch(inputs, batch_size)
    dynamic_shapes = torch.export.ShapesCollection()
    for original, tensor in zip(inputs, resized, strict=True):
        if _is_batched(original, inputs):
            dynamic_shapes[tensor] = {0: Dim.AUTO}
    program = export_module(module, resized, dynamic_shapes)
    graph = _import_program(program, [tuple(tensor.shape) for tensor in resized], is_batch_fixed=False)
    if any(
        node.shape == tuple(new.shape) != old.shape
        for node, old, new in zip(graph.inputs, inputs, resized, strict=True)
    ):
        raise BatchSizeError("the trace fixed the first size of an input")
    return program, graph


def _import_program(
    program: ExportedProgram, shapes: ExampleShapes, is_batch_fixed: bool, ignore_guards: bool = False
) -> Graph:
    """Decomposing takes seconds, so it is a second attempt. `ignore_guards` allows shapes that the trace excludes."""
    try:
        return _convert_program(program, shapes, is_batch_fixed, ignore_guards)
    except UnsupportedOperationError as error:
        try:
            decomposed = decompose_program(program)
        except ExportError:
            raise error from None
        try:
            return _convert_program(decomposed, shapes, is_batch_fixed, ignore_guards)
        except UnsupportedOperationError as decomposed_error:
            if str(decomposed_error) == str(error):
                raise error from None
            raise UnsupportedOperationError(f"{error}. After PyTorch's decompositions, {decomposed_error}") from None


def _convert_program(
    program: ExportedProgram, shapes: ExampleShapes, is_batch_fixed: bool, ignore_guards: bool
) -> Graph:
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedOperationError(f"the module modifies {spec.target!r} in place, which is not supported")
    state = read_state(program)
    placeholders = [node for node in program.graph.find_nodes(op="placeholder") if node not in state]
    inputs = [node.meta.get("val") for node in placeholders]
    if len(inputs) != len(shapes) or not all(isinstance(tensor, torch.Tensor) for tensor in inputs):
        raise TypeError(f"the program takes {len(inputs)} arguments, and each must be a tensor with an example")
    symbols = SymbolTable(inputs, shapes, is_batch_fixed)
    batch_sizes = range(1, 2) if ignore_guards else symbols.find_valid_batch_sizes(program, symbols.example_batch_size)
    if not batch_sizes:
        raise ValueError(f"the program was not exported for inputs of shapes {shapes}")
    importer = Importer(AliasAnalysis(program.graph), symbols, state)
    for node in placeholders:
        importer.add_input(node)
    with torch.no_grad():
        for node in list_live_nodes(program.graph):
            if node.op == "call_function" and not is_concatenated_empty(node):
                importer.import_node(node)

    outputs: list[Any] = []
    results = pytree.tree_unflatten(list(program.graph.output_node().args[0]), program.call_spec.out_spec)
    structure = flatten_results(results, outputs, torch.fx.Node)
    examples = [output.meta.get("val") if isinstance(output, torch.fx.Node) else output for output in outputs]
    for example in examples:
        if not isinstance(example, torch.Tensor) or get_dtype_name(example.dtype) not in FLOAT_DTYPE_NAMES:
            raise UnsupportedOperationError(
                f"the module returns {getattr(example, 'dtype', type(example).__name__)}, which is not supported: "
                f"return tensors of {', '.join(FLOAT_DTYPE_NAMES)}, or containers of them"
            )
    nodes = list(map(importer.get_node, outputs))
    return dataclasses.replace(
        importer.builder.build(nodes, [get_dtype_name(example.dtype) for example in examples]),
        output_structure=structure,
        min_batch_size=batch_sizes.start,
        max_batch_size=batch_sizes[-1],
        example_batch_size=symbols.example_batch_size,
    )
