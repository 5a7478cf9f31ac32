"""Allocates and initializes the structs of `state`, for a launch and for each resident cluster."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorcore.simulator.execution import printing, races, scheduler, state
from tensorcore.simulator.execution.instructions.matrix import MAX_TILE_ELEMENTS, SCRATCH_ELEMENT_COUNT
from tensorcore.simulator.execution.memory_layout import Allocator, round_up, set_fields
from tensorcore.simulator.execution.program import Program
from tensorcore.simulator.execution.shadow_memory import ShadowMemory
from tensorcore.simulator.execution.special_registers import SPECIAL_REGISTERS, ThreadGeometry
from tensorcore.target import DeviceProperties

POISON_VALUE = 0x7FF8_7FFF_7FFF_7FFE  # NaN as a float of any width, and false as a predicate
_SCHEDULER_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)  # ctypes releases the GIL during the call


@dataclass(frozen=True)
class LaunchConfig:
    """A launch's arguments."""

    program: Program
    name: str
    gpu: DeviceProperties
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    dynamic_shared_bytes: int
    check_races: bool
    count: bool

    @property
    def cluster_grid(self) -> tuple[int, ...]:
        return tuple(blocks // size for blocks, size in zip(self.grid, self.cluster, strict=True))

    @property
    def block_warp_count(self) -> int:
        return round_up(math.prod(self.block), 32) // 32

    @property
    def mbarrier_capacity(self) -> int:
        return state.MAX_BLOCK_MBARRIERS * math.prod(self.cluster) * ("mbarriers" in self.program.asm.features)

    @property
    def clock_capacity(self) -> int:
        """The maximum length of a vector clock, or 0 if races are not checked."""
        warp_count = math.prod(self.cluster) * self.block_warp_count
        return (state.CLOCK_ENTRIES_PER_WARP * warp_count + 1 + self.mbarrier_capacity) * self.check_races

    @property
    def total_shared_bytes(self) -> int:
        return self.program.layout.static_shared_bytes + self.dynamic_shared_bytes


def _get_addresses(array: np.ndarray) -> np.ndarray:
    """Return the address of each item along the first axis."""
    return array.ctypes.data + np.arange(len(array)) * array.strides[0]


def _merge_ranges(ranges: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Convert (start, size) pairs to sorted [start, end] pairs, merging those that overlap."""
    merged: list[list[int]] = []
    for start, size in sorted((int(start), int(size)) for start, size in ranges if size):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], start + size)
        else:
            merged.append([start, start + size])
    return merged


class LaunchContext(Allocator):
    """The state that all clusters of a launch share."""

    def __init__(self, config: LaunchConfig, parameters: bytes, memory: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.config = config
        layout = config.program.layout
        instrumentation = frozenset(["races"] * config.check_races + ["counts"] * config.count)
        self.micro_ops = config.program.link(config.gpu.name, instrumentation)
        self.run_clusters = _SCHEDULER_TYPE(scheduler.run_clusters.address)
        self.parameters = self.allocate(len(parameters), dtype=np.uint8)
        self.parameters[:] = np.frombuffer(parameters, np.uint8)
        module_ranges = [(data.ctypes.data, data.size) for data in (self.parameters, *layout.data.values())]
        self.global_ranges = _merge_ranges([*memory, *module_ranges])
        self.shared_ranges = _merge_ranges(layout.list_shared_ranges(config.dynamic_shared_bytes))
        self.cluster_count = math.prod(config.cluster_grid)
        self.next_cluster = self.allocate(1)
        self.shadow: ShadowMemory | None = None
        self.output: list[tuple[int, str]] = []  # (cluster index, text)
        self.record = self.allocate(1, dtype=state.Launch.dtype)
        set_fields(
            self.record,
            micro_ops=self.micro_ops.ctypes.data,
            next_cluster=self.next_cluster.ctypes.data,
            atomic_lock=self.store_integers([0]),
            cluster_grid=self.store_integers(config.cluster_grid),
            cluster_shape=self.store_integers(config.cluster),
            global_ranges=self.store_integers(self.global_ranges),
            global_range_count=len(self.global_ranges),
            shared_ranges=self.store_integers(self.shared_ranges),
            shared_range_count=len(self.shared_ranges),
        )
        self._granule_shifts = {
            index: shift
            for word, shift in sorted(config.program.tracked_parameters.items(), key=lambda item: -item[1])
            for index in range(len(self.global_ranges))
            if self._points_into(word, index)
        }
        self._start_run()

    def _points_into(self, word_index: int, range_index: int) -> bool:
        start, end = self.global_ranges[range_index]
        return start <= int.from_bytes(self.parameters[8 * word_index :][:8].tobytes(), "little") < end

    def _start_run(self) -> None:
        config = self.config
        self.next_cluster[0] = 0
        self.record["last_cluster"] = self.cluster_count - 1
        self.output.clear()
        if config.check_races:
            self.shadow = ShadowMemory(
                ranges=self.global_ranges,
                granule_shifts=self._granule_shifts,
                fenced_cluster_count=self.cluster_count * ("fences" in config.program.asm.features),
                clock_capacity=config.clock_capacity,
            )
            self.record["global_shadow"] = self.shadow.record.ctypes.data

    def track_array(self, range_index: int, granule_shift: int) -> None:
        """Check every access to an array after the next restart, and in the program's later launches."""
        granule_shift = min(granule_shift, self._granule_shifts.get(range_index, granule_shift))
        self._granule_shifts[range_index] = granule_shift
        for word_index in range(len(self.parameters) // 8):
            if self._points_into(word_index, range_index):
                self.config.program.tracked_parameters[word_index] = granule_shift

    def undo_writes(self) -> None:
        assert self.shadow is not None
        self.shadow.restore_memory()

    def restart(self) -> None:
        self.undo_writes()
        self._start_run()

    def complete_grid_barrier(self) -> None:
        self.record["grid_generation"] += 1
        if self.shadow:
            self.shadow.complete_grid_barrier()


class ClusterContext(Allocator):
    """The registers, memory and barriers of one resident cluster."""

    def __init__(self, launch: LaunchContext) -> None:
        super().__init__()
        self.launch = launch
        config = launch.config
        asm = config.program.asm
        block_count = math.prod(config.cluster)
        warp_count = block_count * config.block_warp_count
        self.cluster = self.allocate(1, dtype=state.Cluster.dtype)
        self.warps = self.allocate(warp_count, dtype=state.Warp.dtype)
        self.mbarriers = self.allocate(config.mbarrier_capacity, dtype=state.Mbarrier.dtype)
        self.registers = self._allocate_registers(block_count)
        self.local = self.allocate(warp_count, 32, round_up(asm.local_bytes, 16), dtype=np.uint8)
        self.local[:] = 0xFF
        self.shared = self.allocate(
            block_count,
            round_up(config.program.layout.dynamic_shared_start + config.dynamic_shared_bytes, 1024),
            dtype=np.uint8,
        )
        self.pcs = self.allocate(warp_count, 32)
        self.execution_counts = self.allocate(len(launch.micro_ops))
        self.sectors = self.allocate(2)
        remaining_threads = math.prod(config.block) - 32 * (np.arange(warp_count) % config.block_warp_count)
        set_fields(
            self.warps,
            cluster=self.cluster.ctypes.data,
            index=np.arange(warp_count),
            registers=_get_addresses(self.registers),
            local=self.local.ctypes.data + np.arange(warp_count) * self.local[0].size,
            lane_mask=(1 << np.minimum(remaining_threads, 32)) - 1,
            pcs=_get_addresses(self.pcs),
            generations=_get_addresses(self.allocate(warp_count, state.CLUSTER_BARRIER + 1)),
            times=_get_addresses(self.allocate(warp_count, state.AGENT_TYPE_COUNT)),
        )
        tiles = (
            [*self.allocate(3, MAX_TILE_ELEMENTS, dtype=np.uint32), self.allocate(SCRATCH_ELEMENT_COUNT)]
            if "tiles" in asm.features
            else []
        )
        set_fields(
            self.cluster,
            launch=launch.record.ctypes.data,
            index=-1,
            warps=self.warps.ctypes.data,
            warp_count=warp_count,
            block_count=block_count,
            mbarriers=self.mbarriers.ctypes.data,
            shared=self.shared.ctypes.data,
            shared_stride_bytes=self.shared.shape[1],
            local_stride_bytes=self.local.shape[2],
            tiles=self.store_integers([tile.ctypes.data for tile in tiles]),
            execution_counts=self.execution_counts.ctypes.data,
            sectors=self.sectors.ctypes.data,
        )
        self._allocate_barriers(block_count, warp_count)

    def _allocate_registers(self, block_count: int) -> np.ndarray:
        config = self.launch.config
        asm = self.launch.config.program.asm
        template = np.full(len(asm.slots), POISON_VALUE)
        template[[slot.offset // state.REGISTER_BYTES for slot in asm.constants]] = list(asm.constants.values())
        registers = self.allocate(block_count, config.block_warp_count, len(asm.slots), 32)
        registers[:] = template[:, None]
        geometry = ThreadGeometry(
            rank=np.arange(block_count).reshape(-1, 1, 1),
            thread=np.arange(32 * config.block_warp_count).reshape(-1, 32),
            grid=config.grid,
            block=config.block,
            cluster=config.cluster,
            dynamic_shared_bytes=config.dynamic_shared_bytes,
            total_shared_bytes=config.total_shared_bytes,
            multiprocessor_count=config.gpu.multiprocessor_count,
            parameter_address=self.launch.parameters.ctypes.data,
        )
        for name, slot in asm.special_registers.items():
            if name in SPECIAL_REGISTERS:
                registers[:, :, slot.offset // state.REGISTER_BYTES] = SPECIAL_REGISTERS[name](geometry)
        return registers.reshape(-1, len(asm.slots), 32)

    def _allocate_barriers(self, block_count: int, warp_count: int) -> None:
        """Allocate the blocks, their barriers, and the race detector's vector clocks and shadow memory."""
        config = self.launch.config
        granule_bytes = config.program.asm.granule_bytes
        clock_length = config.clock_capacity
        shadow_length = races.STAMPS_PER_GRANULE * self.shared.size // granule_bytes * config.check_races
        barriers = self.allocate(block_count * state.BLOCK_BARRIER_COUNT + 1, dtype=state.Barrier.dtype)
        clock_count = warp_count + 2 * len(barriers) + 1
        zeroed = self.allocate(clock_count * clock_length + shadow_length)
        clocks = zeroed.ctypes.data + 8 * clock_length * np.arange(clock_count + 1)
        mbarrier_clock_count = 2 * len(self.mbarriers)
        mbarrier_storage = self.allocate(mbarrier_clock_count, clock_length)
        mbarrier_clocks = mbarrier_storage.ctypes.data + 8 * clock_length * np.arange(mbarrier_clock_count)
        for records, pairs in ((barriers, clocks[warp_count:-2]), (self.mbarriers, mbarrier_clocks)):
            set_fields(records, arrival_clock=pairs[::2], published_clock=pairs[1::2])
        self.barriers = barriers
        self.blocks = self.allocate(block_count, dtype=state.Block.dtype)
        set_fields(
            self.blocks,
            rank=np.arange(block_count),
            barriers=_get_addresses(barriers)[: -1 : state.BLOCK_BARRIER_COUNT],
        )
        set_fields(
            self.warps, block=_get_addresses(self.blocks).repeat(config.block_warp_count), clock=clocks[:warp_count]
        )
        set_fields(
            self.cluster,
            blocks=self.blocks.ctypes.data,
            barrier=_get_addresses(barriers)[-1],
            zeroed=zeroed.ctypes.data,
            zeroed_bytes=zeroed.nbytes,
            clock_capacity=clock_length,
            fence_clock=clocks[-2],
            shadow=clocks[-1],
            granule_shift=granule_bytes.bit_length() - 1,
        )

    def __getitem__(self, field: str) -> int:
        return int(self.cluster[field][0])

    def run(self) -> int:
        """Run the scheduler until it needs the host, and return its status."""
        warps = _get_addresses(self.warps).tolist()
        printing.WARP_CONTEXTS.update(dict.fromkeys(warps, self))
        try:
            status = self.launch.run_clusters(self.cluster.ctypes.data)
        finally:
            for warp in warps:
                del printing.WARP_CONTEXTS[warp]
        if status in (state.FAULTED, state.DEADLOCKED):
            # Earlier clusters continue, so that the reported fault is deterministic, unless the launch will restart.
            last_cluster = -1 if self["fault"] in (state.UNTRACKED_ACCESS, state.GLOBAL_RACE) else self["index"]
            self.launch.record["last_cluster"] = min(last_cluster, self.launch.record["last_cluster"][0])
        return status

    def hash_state(self) -> tuple[int, ...]:
        """Return a hash of the execution state. A repeated value means that the cluster is in an infinite loop."""
        return self["index"], self["write_count"], zlib.crc32(self.pcs.data), zlib.crc32(self.registers.data)

    def read_memory(self, warp_address: int, lane: int, address: int, size_bytes: int) -> bytes:
        """Read a thread's global or local memory at a generic address. Return no bytes if it is out of bounds."""
        if address >= state.LOCAL_WINDOW:
            frame = self.local[(warp_address - self.warps.ctypes.data) // self.warps.itemsize, lane]
            return frame[address - state.LOCAL_WINDOW :][:size_bytes].tobytes()
        is_in_bounds = any(start <= address <= end - size_bytes for start, end in self.launch.global_ranges)
        return ctypes.string_at(address, size_bytes) if is_in_bounds else b""

    def append_output(self, text: str) -> None:
        self.launch.output.append((self["index"], text))
