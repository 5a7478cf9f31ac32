"""Tensor cores on the CPU: their arithmetic, their fragment layouts, and the execution of PTX.

Names load on first use, so a program that runs on a GPU does not import them.
"""

from tensorcore.lazy import make_lazy_attributes

_MODULES = {
    "Counters": "execution.counters",
    "Fragment": "fragments",
    "SimulationError": "errors",
    "draw": "drawing",
    "explain": "matrices",
    "hmma_steps": "volta",
    "layout": "layouts",
    "mma": "matrices",
}
__all__ = list(_MODULES)
__getattr__, __dir__ = make_lazy_attributes(__name__, _MODULES)
