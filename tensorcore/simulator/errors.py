"""The simulator's exceptions."""

Index = tuple[int, int, int]


class SimulationError(RuntimeError):
    """An invalid launch, or a fault in a simulated kernel.

    `file` and `line` locate the Python source, and are None unless the PTX was built with line information.
    """

    def __init__(
        self,
        problem: str,
        *,
        kernel: str | None = None,
        block: Index | None = None,
        thread: Index | None = None,
        file: str | None = None,
        line: int | None = None,
        details: str = "",
    ) -> None:
        self.problem = problem
        self.kernel = kernel
        self.block = block
        self.thread = thread
        self.file = file
        self.line = line
        parts = (("kernel", kernel), ("block", block), ("thread", thread))
        location = ", ".join(f"{label} {value}" for label, value in parts if value)
        super().__init__("\n".join(filter(None, (problem, location and f"  in {location}", details))))


class PtxError(SimulationError):
    """Text that is not well-formed PTX."""


class UnsupportedInstructionError(PtxError):
    """An instruction that the simulator, or the simulated GPU, does not support."""


class LaunchError(SimulationError, ValueError):
    """A launch or a tensor map that the driver would refuse."""


class OutOfBoundsError(SimulationError):
    """An access outside every array."""


class MisalignedError(SimulationError):
    """An access whose address is not a multiple of what the instruction needs."""


class DeadlockError(SimulationError):
    """Every live thread is blocked, or spins on memory that no thread will write."""


class RaceError(SimulationError):
    """Two threads access the same memory, at least one by a write, with no synchronization between them."""


class MissingWaitError(RaceError):
    """The result or the source of an asynchronous instruction is used before the wait for it."""


class MissingFenceError(RaceError):
    """TMA or a `wgmma` uses memory with no `fence.proxy.async` after its write, or registers with no `wgmma.fence`."""


class TrapError(SimulationError):
    """The kernel executed a `trap`, or under `debug=True` a failed `assert` or a `raise`."""
