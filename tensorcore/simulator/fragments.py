"""WMMA's load, fill, mma and store on the CPU, over the registers of 32 lanes."""

from dataclasses import dataclass

import numpy as np

from tensorcore.dtypes import ELEMENT_TYPES
from tensorcore.simulator.formats import ACCUMULATORS, OPERANDS, get_format
from tensorcore.simulator.layouts import Layout, Shape, layout
from tensorcore.simulator.matrices import mma


@dataclass(frozen=True, eq=False)
class Fragment:
    """A matrix distributed over lanes. `values[lane, i]` is that lane's `fragment.x[i]`, and is writable."""

    layout: Layout
    values: np.ndarray

    @classmethod
    def load(
        cls, matrix: np.ndarray, operand: str, shape: Shape = (16, 16, 16), *, instruction: str = "wmma"
    ) -> "Fragment":
        """Distribute `matrix` over the lanes, as operand "a", "b" or "c" of an m×n×k multiply."""
        name = get_format(matrix, operand, ACCUMULATORS if operand == "c" else OPERANDS)
        fragment_layout = layout(instruction, shape, operand, name)
        if matrix.shape != fragment_layout.shape:
            raise ValueError(f"operand {operand} of a {shape} multiply is {fragment_layout.shape}, not {matrix.shape}")
        return cls(
            fragment_layout,
            matrix[fragment_layout.rows, fragment_layout.columns].reshape(len(fragment_layout.rows), -1),
        )

    @classmethod
    def fill(
        cls, value: float, format: str = "f32", shape: Shape = (16, 16, 16), *, instruction: str = "wmma"
    ) -> "Fragment":
        """Return an accumulator whose elements all equal `value`."""
        fragment_layout = layout(instruction, shape, "c", format)
        return cls.load(
            np.full(fragment_layout.shape, value, ELEMENT_TYPES[format].dtype), "c", shape, instruction=instruction
        )

    def store(self) -> np.ndarray:
        """Gather the matrix from the lanes. A duplicated element is read from its first copy."""
        matrix = np.empty(self.layout.shape, self.values.dtype)
        distinct_count = matrix.size // len(self.values)
        rows, columns = (table.reshape(self.values.shape) for table in (self.layout.rows, self.layout.columns))
        matrix[rows[:, :distinct_count], columns[:, :distinct_count]] = self.values[:, :distinct_count]
        return matrix

    def mma(self, a: "Fragment", b: "Fragment", *, gpu: str = "h100", xor: bool = False) -> "Fragment":
        """Return the accumulator a @ b + self."""
        operands = a.layout.operand, b.layout.operand, self.layout.operand
        if operands != ("a", "b", "c"):
            raise ValueError(f"c.mma(a, b) takes operands a, b and c, not {', '.join(operands)}")
        instruction = self.layout.instruction
        d = mma(a.store(), b.store(), self.store(), gpu=gpu, instruction=instruction, xor=xor)
        return Fragment(layout=self.layout, values=d[self.layout.rows, self.layout.columns].reshape(self.values.shape))
