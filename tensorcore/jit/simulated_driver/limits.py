"""The one error for all of Numba's host API that the simulator leaves out."""

from tensorcore.simulator.errors import SimulationError

NRT_FEATURE = "allocating memory in a kernel, or the statistics of Numba's allocator (NRT)"


class UnsupportedHostCallError(SimulationError, NotImplementedError):
    """A feature of the CUDA driver that the simulator does not have."""


def make_unsupported_error(feature: str) -> UnsupportedHostCallError:
    return UnsupportedHostCallError(f"the simulator does not support {feature}")
