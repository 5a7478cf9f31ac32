"""The epilogue of a product or a convolution, and its lowering to the expression that kernels are compiled for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES, get_accumulator_dtype
from tensorcore.kernels.epilogue import steps
from tensorcore.kernels.epilogue.activations import get_activation, relu
from tensorcore.kernels.epilogue.expression import Broadcast, EpilogueParams, EpilogueSpec, Input, Step
from tensorcore.kernels.matrices import make_strided_matrices
from tensorcore.kernels.scalar_functions import FUNCTIONS
from tensorcore.kernels.vectors import TaggedVector, make_tagged_vector
from tensorcore.ops.user_epilogue import BoundFunction
from tensorcore.runtime.tensor import Scalar, Tensor


class LoweredEpilogue(NamedTuple):
    spec: EpilogueSpec
    params: EpilogueParams
    output_like_input: Tensor | None  # the tensor behind `spec.output_like_input`, if its step is enabled


class FinalStep(NamedTuple):
    """One of `scalar_functions.FUNCTIONS`. A second operand is `number`, or the residual if that is None."""

    function: str
    number: float | None = None

    @property
    def reads_residual(self) -> bool:
        return FUNCTIONS[self.function].arity == 2 and self.number is None


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """`function(activation(sum * row_scale * scale + bias + residual * residual_scale), row, column)`, rounded once.

    `final_steps` follow the activation, in fp32. If one of them reads the residual, that is not added before.

    Arithmetic is in the accumulator's type, or in fp32 if an integer sum is scaled. `bias` and `scale` are contiguous,
    with one value a column, in that type or (for fp32) in 16 bits. `residual` and `row_scale` have the output's shape,
    the latter by broadcasting.
    """

    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: str | None = None
    final_steps: tuple[FinalStep, ...] = ()
    function: BoundFunction | None = None
    scale: Tensor | None = None
    row_scale: Tensor | None = None
    row_bias: Tensor | None = None  # a second bias, shaped like `row_scale`
    residual_scale: float = 1.0
    tensor_scales: tuple[Tensor | Scalar | float, ...] = ()  # up to two more factors of the sum, of one value each
    # `function` gets the row `first_row + batch * rows_per_batch + row`.
    first_row: int = 0
    rows_per_batch: int = 0

    @property
    def is_scaled(self) -> bool:
        return bool(self.scale or self.row_scale or self.tensor_scales) or self.residual_scale != 1

    @property
    def has_final_residual(self) -> bool:
        return any(step.reads_residual for step in self.final_steps)

    @property
    def accepts_partial_sum(self) -> bool:
        """Whether another launch's part of the sum can be added to the residual."""
        return not (self.is_scaled or self.has_final_residual)

    @property
    def can_transpose(self) -> bool:
        return not (self.is_scaled or self.function or self.row_bias)

    def transpose(self, shape: tuple[int, ...]) -> Self:
        """Return the epilogue of `out.T`, for an output of `shape`."""
        row_bias = self.bias and self.bias.broadcast_to(shape)
        return replace(self, bias=None, row_bias=row_bias).map_tiles(lambda tensor: tensor.T)

    def map_tiles(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Apply to each input that has the output's shape what a planner does to the output."""
        return replace(
            self,
            residual=self.residual and transform(self.residual),
            row_scale=self.row_scale and transform(self.row_scale),
            row_bias=self.row_bias and transform(self.row_bias),
        )

    def slice_rows(self, batches: slice, rows: slice) -> Self:
        """Return the epilogue of `out[batches, rows]`, for a (batch, M, N) output."""
        first_row = self.first_row + batches.start * self.rows_per_batch + rows.start
        return replace(self.map_tiles(lambda tensor: tensor[batches, rows]), first_row=first_row)

    def lower(self, operand_dtype: np.dtype, out: Tensor, *, specialize: bool = False) -> LoweredEpilogue:
        """Build the expression for a (batch, M, N) output.

        The bias, the residual and ReLU are optional steps, so that their absence compiles nothing. With `specialize`,
        an absent residual is left out, for a kernel that has no registers to spare for it.
        """
        accumulator_dtype = get_accumulator_dtype(operand_dtype)
        is_dequantized = self.is_scaled and accumulator_dtype == np.int32
        builder = _ExpressionBuilder(np.dtype(np.float32) if is_dequantized else accumulator_dtype, out)
        add = steps.get_add(builder.compute_dtype)
        if factors := [builder.add_factor(scale) for scale in self.tensor_scales]:
            builder.add_step(steps.multiply_by_product if len(factors) == 2 else steps.multiply, *factors)
        if self.row_scale:
            builder.add_step(steps.multiply, builder.add_tile("row_scale", self.row_scale, Broadcast.ROW))
        if self.scale and self.bias:
            builder.add_step(
                steps.scale_and_add, builder.add_column("scale", self.scale), builder.add_column("bias", self.bias)
            )
        elif self.scale:
            builder.add_step(steps.multiply, builder.add_column("scale", self.scale))
        else:
            builder.add_step(add, builder.add_column("bias", self.bias), is_enabled=self.bias is not None)
        if self.row_bias:
            builder.add_step(add, builder.add_tile("row_bias", self.row_bias, Broadcast.ROW))
        has_residual = self.residual is not None
        if (has_residual or not specialize) and not self.has_final_residual:
            residual = builder.add_tile("residual", self.residual, Broadcast.TILE)
            if self.is_scaled:
                builder.add_step(
                    steps.add_scaled, residual, builder.add_scalar(self.residual_scale), is_enabled=has_residual
                )
            else:
                builder.add_step(add, residual, is_enabled=has_residual)
        if self.activation not in (None, "relu"):
            is_result_16bit = out.dtype.itemsize == 2 and not self.function
            builder.add_step(get_activation(str(self.activation), builder.compute_dtype, is_result_16bit))
        elif out.dtype != np.uint8 or self.function or self.final_steps:  # Saturation to uint8 subsumes ReLU.
            builder.add_step(relu, is_enabled=self.activation == "relu")
        for step in self.final_steps:
            operands = [] if step.number is None else [builder.add_scalar(step.number)]
            operands += [builder.add_tile("residual", self.residual, Broadcast.TILE)] if step.reads_residual else []
            builder.add_step(FUNCTIONS[step.function].function, *operands)
        return builder.build(accumulator_dtype, self.function, self.first_row, self.rows_per_batch)


@dataclass(frozen=True, kw_only=True)
class EpilogueStep:
    """`value = function(value, *operands)` in fp32. An operand has one value a column, or the output's shape."""

    function: Callable[..., object]
    operands: tuple[Tensor, ...] = ()


def lower_steps(sequence: Sequence[EpilogueStep], accumulator_dtype: np.dtype, out: Tensor) -> LoweredEpilogue:
    """Build the expression of any sequence of steps, none of them optional, for an (M, N) output."""
    builder = _ExpressionBuilder(np.dtype(np.float32), out[None])
    for step in sequence:
        inputs = [
            builder.add_column("an operand", operand)
            if operand.ndim == 1
            else builder.add_tile("an operand", operand[None], Broadcast.TILE)
            for operand in step.operands
        ]
        builder.add_step(step.function, *inputs)
    return builder.build(accumulator_dtype)


class _ExpressionBuilder:
    """Collects steps, and the run-time value of each input that they declare."""

    def __init__(self, compute_dtype: np.dtype, out: Tensor) -> None:
        self.compute_dtype = compute_dtype
        self.out = out
        self.steps: list[Step] = []
        self.enabled_steps = 0
        self.scalars: list[np.generic | Scalar] = []
        self.columns: list[TaggedVector] = []
        self.tiles: list[Tensor | None] = []

    def add_step(self, function: Callable[..., object], *inputs: Input, is_enabled: bool | None = None) -> None:
        """The step is optional if `is_enabled` is given."""
        self.enabled_steps |= bool(is_enabled) << len(self.steps)
        self.steps.append(Step(function, inputs, is_optional=is_enabled is not None))

    def add_scalar(self, value: Scalar | float) -> Input:
        dtype = self.compute_dtype
        self.scalars.append(value.astype(dtype) if isinstance(value, Scalar) else dtype.type(value))
        return Input(Broadcast.SCALAR, len(self.scalars) - 1)

    def add_factor(self, value: Tensor | Scalar | float) -> Input:
        """A value in memory is a row input that all rows share."""
        if isinstance(value, Tensor):
            return self.add_tile("a scale", value.broadcast_to(self.out.shape), Broadcast.ROW)
        return self.add_scalar(value)

    def add_column(self, name: str, vector: Tensor | None) -> Input:
        dtypes = FLOAT_DTYPES[:3] if self.compute_dtype == np.float32 else (self.compute_dtype,)
        if vector and (vector.dtype not in dtypes or vector.shape != self.out.shape[2:] or not vector.is_contiguous):
            raise TypeError(
                f"{name} must be {self.out.shape[2]} contiguous values of {' or '.join(map(str, dtypes))}, "
                f"not {vector.dtype} of shape {vector.shape}"
            )
        self.columns.append(make_tagged_vector(vector))
        return Input(Broadcast.COLUMN, len(self.columns) - 1)

    def add_tile(self, name: str, tensor: Tensor | None, broadcast: Broadcast) -> Input:
        """An absent tile is declared with the dtype that one usually has."""
        is_integer = self.compute_dtype not in FLOAT_DTYPES
        if tensor and tensor.shape != self.out.shape:
            raise ValueError(f"{name} has shape {tensor.shape}, and the output has shape {self.out.shape}")
        if tensor and is_integer and tensor.dtype in FLOAT_DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}, and integer operands need an integer {name}")
        usual_dtype = self.compute_dtype if is_integer else self.out.dtype
        self.tiles.append(tensor)
        return Input(broadcast, len(self.tiles) - 1, tensor.dtype if tensor else usual_dtype)

    def build(
        self,
        accumulator_dtype: np.dtype,
        function: BoundFunction | None = None,
        first_row: int = 0,
        rows_per_batch: int = 0,
    ) -> LoweredEpilogue:
        spec = EpilogueSpec(
            accumulator_dtype=accumulator_dtype,
            compute_dtype=self.compute_dtype,
            output_dtype=self.out.dtype,
            steps=tuple(self.steps),
            function=function.compile(self.compute_dtype) if function else None,
        )
        params = EpilogueParams(
            output=make_strided_matrices(self.out),
            m=self.out.shape[1],
            n=self.out.shape[2],
            enabled_steps=self.enabled_steps,
            scalars=tuple(self.scalars),
            columns=tuple(self.columns),
            tiles=tuple(map(make_strided_matrices, self.tiles)),
            first_row=np.int64(first_row),
            rows_per_batch=np.int64(rows_per_batch),
            function_args=function.arguments if function else (),
        )
        like_input = spec.output_like_input
        return LoweredEpilogue(spec, params, output_like_input=self.tiles[like_input.index] if like_input else None)
