"""Interprets the symbolic sizes of an exported program as multiples of the batch size."""

from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from tensorcore.graph.ir import MAX_BATCH_SIZE
from tensorcore.graph.sizes import BatchSize, BatchSizeError

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BATCH_SYMBOL = sympy.Symbol("batch_size", integer=True, positive=True)
_MAX_ENUMERATED_BATCH_SIZE = 4096


class SymbolTable:
    """Gives each symbol of the inputs' shapes its example's value, or the batch size if it is that.

    With `is_batch_fixed`, every symbol keeps its example's value.
    """

    def __init__(self, inputs: list[torch.Tensor], example_shapes: list[tuple[int, ...]], is_batch_fixed: bool) -> None:
        self._inputs = inputs
        self._values: dict[sympy.Symbol, sympy.Expr] = {}
        self._evaluated: dict[sympy.Basic, Any] = {}
        self.example_batch_size = 1
        for index, (tensor, example_shape) in enumerate(zip(inputs, example_shapes, strict=True)):
            for axis, (size, example_size) in enumerate(zip(tensor.shape, example_shape, strict=False)):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    if axis == 0 and not (is_batch_fixed or self.has_batch_size):
                        self.example_batch_size = example_size
                    is_batch = axis == 0 and not is_batch_fixed and example_size == self.example_batch_size
                    self._values.setdefault(size.node.expr, _BATCH_SYMBOL if is_batch else sympy.Integer(example_size))
            shape = tuple(self._substitute(size).subs(_BATCH_SYMBOL, self.example_batch_size) for size in tensor.shape)
            if shape != example_shape:
                raise ValueError(
                    f"example {index} has shape {example_shape}, and the program takes {tuple(tensor.shape)}"
                )

    @property
    def has_batch_size(self) -> bool:
        return _BATCH_SYMBOL in self._values.values()

    def evaluate(self, value: Any) -> Any:
        """Return a symbolic number as a Python number or a `BatchSize`."""
        if not isinstance(value, SYMBOLIC_TYPES):
            return value
        if value.node.expr not in self._evaluated:
            self._evaluated[value.node.expr] = self._evaluate_symbolic(value)
        return self._evaluated[value.node.expr]

    def _evaluate_symbolic(self, value: Any) -> Any:
        expression = self._substitute(value)
        if not expression.free_symbols:
            return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](expression)
        if expression.free_symbols != {_BATCH_SYMBOL}:
            raise ValueError(f"the size or number {expression} depends on the data")
        if isinstance(value, torch.SymInt) and (factor := expression / _BATCH_SYMBOL).is_Integer and factor > 0:
            return BatchSize(int(factor))
        raise BatchSizeError(f"{expression} is not a multiple of the batch size")

    def find_valid_batch_sizes(self, program: ExportedProgram, batch_size: int) -> range:
        """Return the batch sizes around `batch_size` for which every assumption of the trace holds. It may be empty."""
        conditions = set(self._list_conditions(program)) - {sympy.true}

        def is_valid(size: int) -> bool:
            return all(condition.subs(_BATCH_SYMBOL, size) == sympy.true for condition in conditions)

        if not is_valid(batch_size):
            return range(0)
        start = next((size + 1 for size in range(batch_size - 1, 0, -1) if not is_valid(size)), 1)
        conditions = {condition for condition in conditions if not _holds_from(condition, batch_size)}
        if not conditions:
            return range(start, MAX_BATCH_SIZE + 1)
        candidates = range(batch_size + 1, batch_size + _MAX_ENUMERATED_BATCH_SIZE)
        return range(start, next((size for size in candidates if not is_valid(size)), candidates.stop))

    def _list_conditions(self, program: ExportedProgram) -> list[sympy.Basic]:
        conditions = []
        for symbol, bounds in program.range_constraints.items():
            if symbol in self._values:
                conditions.append(symbol >= bounds.lower)
                conditions += [symbol <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
        symbolic_sizes = [size for tensor in self._inputs for size in tensor.shape if isinstance(size, torch.SymInt)]
        for environment in {size.node.shape_env for size in symbolic_sizes}:
            conditions += [environment.replace(guard.expr) for guard in environment.guards]
        for node in program.graph.nodes:
            if node.target is torch.ops.aten._assert_scalar.default and isinstance(node.args[0], torch.fx.Node):
                conditions.append(node.args[0].meta["val"])
            if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
                conditions += _list_squeeze_conditions(node)
        # Any other symbol is a size that depends on the data, whose operation the importer refuses.
        substituted = map(self._substitute, conditions)
        return [condition for condition in substituted if condition.free_symbols <= {_BATCH_SYMBOL}]

    def _substitute(self, value: Any) -> sympy.Basic:
        expression = value.node.expr if isinstance(value, SYMBOLIC_TYPES) else value
        return sympy.sympify(sympy.sympify(expression).xreplace(self._values))


def _list_squeeze_conditions(node: torch.fx.Node) -> list[sympy.Basic]:
    """PyTorch records no guard when `squeeze` keeps an axis of symbolic size."""
    shape = node.args[0].meta["val"].shape
    axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
    sizes = [shape[axis] for axis in ([axes] if isinstance(axes, int) else axes) if shape]
    return [sympy.Ne(size.node.expr, 1) for size in sizes if isinstance(size, torch.SymInt)]


def _holds_from(condition: sympy.Basic, batch_size: int) -> bool:
    """Return whether SymPy can show that `condition` holds for every size from `batch_size` on."""
    excess = sympy.Symbol("excess", integer=True, nonnegative=True)
    return bool(condition.subs(_BATCH_SYMBOL, batch_size + excess) == sympy.true)
