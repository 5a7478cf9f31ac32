"""Performance counters of simulated launches."""

from collections import Counter
from dataclasses import dataclass, field, fields


@dataclass
class Counters:
    """Instruction and memory-traffic counts. `+` sums them over launches. They do not predict time."""

    launches: int = 0
    instructions: int = 0  # PTX instructions, each counted once for a warp
    tensor_instructions: int = 0  # a wgmma counts once for its four warps
    tensor_operations: int = 0  # 2 × M × N × K for each of those
    global_load_sectors: int = 0  # distinct 32-byte sectors in each warp's request, before any cache
    global_store_sectors: int = 0  # atomics count as stores
    shared_transactions: int = 0  # requests to the 32 banks, conflict replays included
    bank_conflicts: int = 0  # transactions beyond the minimum for the access widths
    opcodes: Counter[str] = field(default_factory=Counter, repr=False)  # `instructions`, by full opcode

    @property
    def global_sectors(self) -> int:
        return self.global_load_sectors + self.global_store_sectors

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(
            **{counter.name: getattr(self, counter.name) + getattr(other, counter.name) for counter in fields(self)}
        )
