"""Describes a planned graph: its fused layers, and the kernels of each."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from tensorcore.graph import operators
from tensorcore.graph.binary_operators import BinaryLayer
from tensorcore.graph.lowering.planner import PlannedLayer, get_layer_name
from tensorcore.graph.packed_operators import CooperativeLayers, PackedLayer


class LayerDescription(NamedTuple):
    name: str
    operation: str
    shape: tuple[int, ...]
    kernels: tuple[str, ...]  # one for each launch
    precision: str  # in an int8 model, "int8" or "fp16"


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """Print it for a table of `layers`."""

    target: str
    precision: str
    layers: tuple[LayerDescription, ...]
    workspace_bytes: int

    def __repr__(self) -> str:
        rows = [["layer", "operation", "precision", "result", "kernels"]]
        for layer in self.layers:
            runs = ((kernel, len(list(run))) for kernel, run in itertools.groupby(layer.kernels))
            kernels = ", ".join(kernel if count == 1 else f"{count} × {kernel}" for kernel, count in runs)
            rows.append([layer.name, layer.operation, layer.precision, "×".join(map(str, layer.shape)), kernels])
        if self.precision != "int8":
            rows = [row[:2] + row[3:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        launch_count = sum(len(layer.kernels) for layer in self.layers)
        summary = (
            f"{launch_count} launches in {self.precision} on {self.target}, {self.workspace_bytes:,} bytes of workspace"
        )
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), summary])


def describe_layer(layer: PlannedLayer, model_precision: str) -> LayerDescription:
    is_int8 = isinstance(layer.node.operator, operators.Int8Layer)
    return LayerDescription(
        name=get_layer_name(layer.node),
        operation="result"
        if layer.is_result_copy
        else _describe_operation(layer.node.operator, len(layer.node.inputs)),
        shape=layer.shape,
        kernels=tuple(launch.kernel.__name__ for launch in layer.launches),
        precision="int8" if is_int8 else "fp16" if model_precision == "int8" else model_precision,
    )


def _describe_operation(operator: operators.Operator, input_count: int) -> str:
    match operator:
        case operators.Int8Layer(layer=layer):
            return _describe_operation(layer, input_count - 1)
        case operators.PooledConv2d(layer=layer):
            return _describe_operation(layer, input_count) + " + maxpool"
        case operators.Conv2d(window=window, group_count=group_count):
            product = "conv2d {}×{}".format(*window.size) + f" in {group_count} groups" * (group_count > 1)
            return " + ".join([product, *_list_epilogue_steps(operator, input_count)])
        case operators.Linear():
            return " + ".join(["linear", *_list_epilogue_steps(operator, input_count)])
        case operators.Stem(has_relu=has_relu):
            return f"conv2d 7×7{' + relu' * has_relu} + maxpool"
        case BinaryLayer() | PackedLayer():
            return operator.describe()
        case CooperativeLayers(layers=layers):
            return f"{len(layers)} cooperative layers"
        case operators.Elementwise(expression=expression):
            return " + ".join(instruction.function for instruction in expression)
        case operators.Reduce(reduction=reduction):
            return reduction
    return type(operator).__name__.lower()


def _list_epilogue_steps(layer: operators.Conv2d | operators.Linear, input_count: int) -> list[str]:
    has_addend = input_count > 3 and not any(step.reads_residual for step in layer.final_steps)
    addends = ["residual" if input_count == 4 else "shortcut"] * has_addend
    return [*addends, *filter(None, [layer.activation]), *(step.function for step in layer.final_steps)]
