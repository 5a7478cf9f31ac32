"""The instruction set. Importing a family registers its decoders."""

from tensorcore.simulator.execution.instructions import (  # noqa: F401
    atomics,
    barriers,
    bits,
    control,
    conversions,
    copies,
    floating,
    integer,
    matrix,
    mbarriers,
    memory,
    tensormap,
    tma,
    warps,
    wgmma,
)
