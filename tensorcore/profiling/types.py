"""Type aliases for the code under measurement."""

from collections.abc import Callable
from typing import Any

type Array = Any  # of NumPy, CuPy, PyTorch or Numba, which share no base class
type Workload = Callable[[], Array]
type ResultCheck = Callable[[Array], object]  # raises AssertionError if the result is wrong
