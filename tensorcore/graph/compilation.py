"""`tc.compile`."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from tensorcore.graph.ir import Graph
from tensorcore.graph.model import PRECISIONS, CompiledModel, check_precision
from tensorcore.graph.passes.pipeline import optimize_graph
from tensorcore.graph.quantization.calibration import DEFAULT_TOLERANCE, quantize_graph
from tensorcore.runtime import arrays


@runtime_checkable
class GraphSource(Protocol):
    """A network of one input, whose graph depends on that input's shape and dtype."""

    def build_graph(self, shape: tuple[int, ...], dtype: np.dtype) -> Graph: ...


def compile(
    module: Any,
    example_inputs: Any = None,
    *,
    precision: str = "fp16",
    calibration: Any = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> CompiledModel:
    """Compile an `nn.Module` in evaluation mode, an `ExportedProgram`, or one of our graphs and models.

    Those are a `tc.graph.Graph`, a `tc.binary.Network` and a compiled model. `example_inputs` is an array, a tuple of
    arrays or a dictionary of `forward`'s first arguments, which a module and a `Network` require. They fix the inputs'
    shapes, except the batch size.

    The weights are copied. `precision` is "fp16", "bf16", "fp32" or "int8": the type of the weights and
    of the stored activations. int8 runs the model on `calibration`: typical inputs, or an iterable of batches of them.
    Layers then stay in fp16 until each result's RMS error is within `tolerance` times its standard deviation. Raises
    `tc.graph.UnsupportedOperationError` with the name and the module of an unsupported operation.
    """
    check_precision(precision, PRECISIONS)
    if (calibration is None) == (precision == "int8"):
        raise ValueError("precision='int8' needs `calibration` inputs, and the other precisions take none")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, not {tolerance}")
    examples = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    if example_inputs is None:
        examples = ()
    metadata = None
    if isinstance(module, CompiledModel):
        if module.precision == "int8":
            raise ValueError("an int8 model has only its rounded weights: compile the original one")
        graph = module.graph
        metadata = module.metadata
    elif isinstance(module, Graph):
        graph = module
    elif isinstance(module, GraphSource):
        if len(examples) != 1:
            raise TypeError(f"a {type(module).__name__} needs one example input, not {len(examples)}")
        layout = arrays.get_backend(examples[0]).get_layout(examples[0])
        graph = module.build_graph(layout.shape, layout.dtype)
    else:
        from tensorcore.graph.pytorch.exporting import import_module

        graph = import_module(module, examples)
        examples = ()
    if precision == "int8":
        graph = quantize_graph(optimize_graph(graph, PRECISIONS[precision]), calibration, tolerance).graph
    model = CompiledModel(graph, precision, metadata)
    model.explain(*examples)  # Planning checks the examples, and reports any layer that no kernel supports.
    return model
