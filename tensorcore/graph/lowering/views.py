"""Views whose reshapes are deferred, so that a chain of reshapes and permutes costs at most one copy."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tensorcore.ops.elementwise.copy import ensure_contiguous, plan_copy, try_reshape
from tensorcore.ops.vectorization import AxisOrder, coalesce_axes, get_axis_order
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor


class View(NamedTuple):
    """The elements of `tensor`, in C order, with `shape`. The shapes differ only if no strides can express that."""

    tensor: Tensor
    shape: tuple[int, ...]

    @property
    def is_strided(self) -> bool:
        return self.tensor.shape == self.shape


class _Factorization(NamedTuple):
    """A view's tensor, split so that each axis of the view is a run of its axes."""

    tensor: Tensor
    groups: list[list[int]]


def make_view(tensor: Tensor, shape: tuple[int, ...] | None = None) -> View:
    if shape is None:
        return View(tensor, tensor.shape)
    return View(try_reshape(tensor, shape) or tensor, shape)


def try_permute(view: View, axes: Sequence[int]) -> View | None:
    """Return None if that needs a copy."""
    if view.is_strided:
        return make_view(view.tensor.transpose(*axes))
    if not (factors := _factorize(view)):
        return None
    order = [factor for axis in axes for factor in factors.groups[axis]]
    return make_view(factors.tensor.transpose(*order), tuple(view.shape[axis] for axis in axes))


def get_view_order(view: View) -> AxisOrder:
    """Return the order in memory that is closest to the view's."""
    if view.is_strided:
        return get_axis_order(view.tensor)
    if not (factors := _factorize(view)):
        return tuple(range(len(view.shape)))
    order = get_axis_order(factors.tensor)
    return tuple(
        sorted(range(len(view.shape)), key=lambda axis: max(map(order.index, factors.groups[axis]), default=-1))
    )


def plan_view_copy(plan: Plan, view: View, destination: Tensor) -> None:
    source = view.tensor if view.is_strided or not (factors := _factorize(view)) else factors.tensor
    if reshaped := try_reshape(destination, source.shape):
        plan_copy(plan, source, reshaped)
    else:
        plan_copy(plan, ensure_contiguous(plan, source, source.dtype).reshape(*view.shape), destination)


def _factorize(view: View) -> _Factorization | None:
    (tensor,) = coalesce_axes([view.tensor])
    view_bounds = list(itertools.accumulate(view.shape, operator.mul, initial=1))
    bounds = sorted({*view_bounds, *itertools.accumulate(tensor.shape, operator.mul)})
    if any(upper % lower for lower, upper in itertools.pairwise(bounds)):
        return None
    return _Factorization(
        tensor=tensor.reshape(*(upper // lower for lower, upper in itertools.pairwise(bounds))),
        groups=[
            list(range(bounds.index(lower), bounds.index(upper))) for lower, upper in itertools.pairwise(view_bounds)
        ],
    )
