"""Small kernels that each have one planted bug, and a corrected twin."""

from . import asynchronous, global_memory, shared_memory  # noqa: F401
from .bug import BUGS, PlantedBug

__all__ = ["BUGS", "PlantedBug"]
