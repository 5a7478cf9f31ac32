"""Plans a whole graph: checks the arguments, lowers each node, and lays out the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES
from tensorcore.graph import binary_operators, operators, packed_operators
from tensorcore.graph.ir import Graph, Node
from tensorcore.graph.lowering import attention, binary, memory_bound, packed, products
from tensorcore.graph.lowering.context import CHANNELS_LAST, LoweringContext, slice_axis
from tensorcore.graph.lowering.views import View, make_view, plan_view_copy, try_permute
from tensorcore.graph.passes.batch_slicing import NO_SLICE_LIMITS, SliceLimits, slice_batch
from tensorcore.graph.passes.binary import find_fp32_nodes
from tensorcore.graph.passes.concatenation import assign_placements
from tensorcore.graph.passes.quantized_storage import find_quantized_dtypes
from tensorcore.graph.passes.rewriting import count_uses
from tensorcore.graph.sizes import BATCH, is_fixed, resolve_shape
from tensorcore.kernels.vector_codec import VECTOR_DTYPES
from tensorcore.ops.elementwise.copy import plan_copy
from tensorcore.ops.images import view_as_nhwc
from tensorcore.ops.vectorization import allocate_in_order, get_axis_order, invert_order
from tensorcore.runtime.plan import Launch, Plan
from tensorcore.runtime.tensor import Tensor

_PACKED_OPERATORS = packed_operators.PackedLayer | packed_operators.CooperativeLayers


class PlannedLayer(NamedTuple):
    node: Node
    shape: tuple[int, ...]
    launches: list[Launch]
    is_result_copy: bool  # whether it only gives an output its dtype and layout


class PlannedGraph(NamedTuple):
    outputs: tuple[Tensor, ...]
    layers: list[PlannedLayer]  # those with launches


def plan_graph(
    plan: Plan,
    graph: Graph,
    dtype: np.dtype,
    inputs: Sequence[Tensor],
    *,
    slice_limits: SliceLimits = NO_SLICE_LIMITS,
    linear_precision: str = "full",
    is_channels_last: bool = False,
) -> PlannedGraph:
    """Add the launches of an optimized graph, whose activations are stored as `dtype`.

    `linear_precision` is that of fp32 linear layers, as in `tc.matmul`. With `is_channels_last`, images are returned in
    that format whatever the first input's is.
    """
    batch_size = _check_inputs(graph, inputs)
    output_dtypes = list(map(np.dtype, graph.output_dtypes))
    if batch_size == 0:
        shapes = (resolve_shape(node.shape, 0) for node in graph.outputs)
        return PlannedGraph(outputs=tuple(map(plan.empty, shapes, output_dtypes)), layers=[])
    graph = slice_batch(graph, dtype, batch_size, slice_limits, plan.target)
    context = LoweringContext(
        plan,
        graph,
        dtype=dtype,
        batch_size=batch_size,
        placements=assign_placements(graph),
        result_dtypes=_find_result_dtypes(graph) | find_quantized_dtypes(graph),
        linear_precision=linear_precision,
    )
    layers: list[PlannedLayer] = []
    fp32_nodes = find_fp32_nodes(graph)

    def plan_layer[Result](node: Node, lower: Callable[..., Result], *arguments: Any) -> Result:
        first_launch = len(plan.launches)
        context.dtype = np.dtype(np.float32) if node in fp32_nodes else dtype
        with plan.section(get_layer_name(node)):
            result = lower(context, node, *arguments)
        if launches := plan.launches[first_launch:]:
            shape = context.get_shape(node)
            layers.append(
                PlannedLayer(node=node, shape=shape, launches=launches, is_result_copy=lower is _lower_output)
            )
        return result

    for node, tensor in zip(graph.inputs, inputs, strict=True):
        context.views[node] = make_view(plan_layer(node, _lower_input, tensor))
    for node in graph.list_nodes():
        if node.inputs and node not in context.views:  # A binary layer also stores its signs and its pool.
            result = plan_layer(node, _LOWERINGS[type(node.operator)], node.operator)
            context.views[node] = result if isinstance(result, View) else make_view(result)
    outputs: list[Tensor] = []
    is_channels_last |= inputs[0].ndim == 4 and view_as_nhwc(inputs[0]).is_contiguous and not inputs[0].is_contiguous
    for node, output_dtype in zip(graph.outputs, output_dtypes, strict=True):
        outputs.append(plan_layer(node, _lower_output, output_dtype, is_channels_last, outputs))
    _drop_unused_constants(plan)
    return PlannedGraph(outputs=tuple(outputs), layers=layers)


def get_layer_name(node: Node) -> str:
    return node.name or type(node.operator).__name__.lower()


def _check_inputs(graph: Graph, inputs: Sequence[Tensor]) -> int:
    """Return the batch size, or 1 if the graph has none."""
    if len(inputs) != len(graph.inputs) or not all(inputs):
        raise TypeError(f"the model takes {len(graph.inputs)} arrays, not {sum(map(bool, inputs))}")
    pairs = list(zip(graph.inputs, inputs, strict=True))
    sizes = (
        size
        for node, tensor in pairs
        for expected, size in zip(node.shape, tensor.shape, strict=False)
        if expected == BATCH
    )
    batch_size = next(sizes, 1)
    for index, (node, tensor) in enumerate(pairs):
        assert isinstance(node.operator, operators.Input)
        if tensor.shape != resolve_shape(node.shape, batch_size):
            raise ValueError(f"input {index} has shape {tensor.shape}, and the model was compiled for {node.shape}")
        is_float = node.operator.dtype in operators.FLOAT_DTYPE_NAMES
        if tensor.dtype not in (FLOAT_DTYPES if is_float else [np.dtype(node.operator.dtype)]):
            expected = "a floating-point type" if is_float else node.operator.dtype
            raise TypeError(f"input {index} is {tensor.dtype}, and the model was compiled for {expected}")
    is_empty = batch_size == 0 and graph.min_batch_size == 1 and not any(is_fixed(node.shape) for node in graph.outputs)
    if not (is_empty or graph.min_batch_size <= batch_size <= graph.max_batch_size):
        raise ValueError(
            f"the model is valid for batch sizes from {graph.min_batch_size:,} to {graph.max_batch_size:,}, not "
            f"{batch_size:,}: compile it with an example of that size"
        )
    return batch_size


def _find_result_dtypes(graph: Graph) -> dict[Node, np.dtype]:
    """A layer that only an output reads, directly or through views and concatenations, rounds once to its dtype."""
    use_counts = count_uses(graph)
    dtypes = {}
    pending = list(zip(graph.outputs, graph.output_dtypes, strict=True))
    while pending:
        node, dtype = pending.pop()
        if use_counts[node] == 1:
            dtypes[node] = np.dtype(dtype)
            if isinstance(node.operator, operators.Reshape | operators.Permute | operators.Concat):
                pending += ((operand, dtype) for operand in set(node.inputs))
    return dtypes


def _lower_input(context: LoweringContext, node: Node, tensor: Tensor) -> Tensor:
    """Only a packed layer reads other dtypes than those of the activations."""
    if tensor.dtype in VECTOR_DTYPES:
        return tensor
    readers = (reader.operator for reader in context.graph.list_nodes() if node in reader.inputs)
    if all(isinstance(reader, _PACKED_OPERATORS) for reader in readers):
        return tensor
    converted = allocate_in_order(context.plan, tensor.shape, context.dtype, get_axis_order(tensor))
    plan_copy(context.plan, tensor.view(np.uint8) if tensor.dtype == np.bool_ else tensor, converted)
    return converted


def _lower_output(
    context: LoweringContext, node: Node, dtype: np.dtype, is_channels_last: bool, earlier_outputs: list[Tensor]
) -> Tensor:
    """A result is a whole new buffer: C-contiguous, or channels last if it is a batch of images like the input."""
    plan = context.plan
    view = context.get_view(node)
    order = CHANNELS_LAST if is_channels_last and len(view.shape) == 4 else tuple(range(len(view.shape)))
    tensor = view.tensor
    is_new = plan.sizes.get(tensor.buffer) == tensor.nbytes and all(
        tensor.buffer != other.buffer for other in earlier_outputs
    )
    if is_new and view.is_strided and tensor.dtype == dtype and (ordered := tensor.transpose(*order)).is_contiguous:
        return ordered.reshape(-1).reshape(*ordered.shape).transpose(*invert_order(order))
    result = allocate_in_order(plan, view.shape, dtype, order)
    plan_view_copy(plan, view, result)
    return result


def _lower_view(context: LoweringContext, node: Node, operator: operators.Operator) -> View | Tensor:
    (x,) = node.inputs
    match operator:
        case operators.Reshape():
            return make_view(context.get_view(x).tensor, context.get_shape(node))
        case operators.Permute(axes=axes):
            return try_permute(context.get_view(x), axes) or context.get_strided(x).transpose(*axes)
        case operators.Slice(axis=axis, start=start, stop=stop, step=step):
            return slice_axis(context.get_strided(x), axis, slice(start, stop, step))
    return context.get_strided(x).broadcast_to(context.get_shape(node))


def _lower_concat(context: LoweringContext, node: Node, operator: operators.Concat) -> Tensor:
    out = context.allocate_concatenation(node, memory_bound.select_result_order(context, node))
    start = 0
    for operand in node.inputs:
        stop = start + context.get_shape(operand)[operator.axis]
        context.fill_slice(operand, slice_axis(out, operator.axis, slice(start, stop)))
        start = stop
    return out


def _drop_unused_constants(plan: Plan) -> None:
    """Only the packed form of a weight is copied to the GPU."""
    used_buffers = {tensor.buffer for launch in plan.launches for tensor in launch.parameters.tensors}
    plan.constants = {buffer: constant for buffer, constant in plan.constants.items() if buffer in used_buffers}


_LOWERINGS: dict[type, Callable[[LoweringContext, Node, Any], View | Tensor]] = {
    operators.Conv2d: products.lower_conv2d,
    operators.Stem: products.lower_stem,
    operators.PooledConv2d: products.lower_pooled_conv2d,
    operators.Linear: products.lower_linear,
    operators.Int8Layer: products.lower_int8_layer,
    operators.Quantize: memory_bound.lower_quantize,
    operators.Matmul: products.lower_matmul,
    operators.Attention: attention.lower_attention,
    operators.MaxPool: memory_bound.lower_pool,
    operators.AveragePool: memory_bound.lower_pool,
    operators.AdaptivePool: memory_bound.lower_adaptive_pool,
    operators.Interpolate: memory_bound.lower_interpolate,
    operators.Gather: memory_bound.lower_gather,
    operators.LayerNorm: memory_bound.lower_row_function,
    operators.Softmax: memory_bound.lower_row_function,
    operators.Reduce: memory_bound.lower_reduce,
    operators.Elementwise: memory_bound.lower_elementwise,
    binary_operators.Signs: binary.lower_signs,
    binary_operators.BinaryLayer: binary.lower_binary_layer,
    packed_operators.PackedLayer: packed.lower_packed_layer,
    packed_operators.CooperativeLayers: packed.lower_cooperative_layers,
    operators.Concat: _lower_concat,
    operators.Reshape: _lower_view,
    operators.Permute: _lower_view,
    operators.Slice: _lower_view,
    operators.Broadcast: _lower_view,
}
