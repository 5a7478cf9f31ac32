"""Allocates the shadow of a launch's global memory, and undoes the launch's writes."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from tensorcore.simulator.execution import global_races, shadow_pages, state
from tensorcore.simulator.execution.memory_layout import Allocator, set_fields

MAX_SLOT_COUNT = 1 << 16  # 64 MiB for each plane in use
RECYCLED_SLOT_FRACTION = 4  # the last quarter of the slots follow the latest accesses; the others keep the earliest
MAX_FENCE_TABLE_BYTES = 16 << 20


class ShadowMemory(Allocator):
    """The state of `global_races` for one run of a launch. The host commits its memory only on first use.

    `granule_shifts` has the arrays to track from the start, by their index in `ranges`. `fenced_cluster_count` is the
    number of clusters that may execute a fence.
    """

    def __init__(
        self,
        ranges: Sequence[Sequence[int]],
        granule_shifts: Mapping[int, int],
        fenced_cluster_count: int,
        clock_capacity: int,
    ) -> None:
        super().__init__()
        sizes = [end - start for start, end in ranges]
        page_counts = [(size_bytes >> shadow_pages.PAGE_SHIFT) + 2 for size_bytes in sizes]  # at 1 byte a granule
        self._page_tables = [np.zeros(page_count, np.int64) for page_count in page_counts]
        self._backups = [np.empty(size_bytes, np.uint8) for size_bytes in sizes]
        self.arrays = self.allocate(len(ranges), dtype=state.ArrayShadow.dtype)
        set_fields(
            self.arrays,
            start=[start for start, _ in ranges],
            end=[end for _, end in ranges],
            granule_shift=[granule_shifts.get(index, shadow_pages.UNUSED) for index in range(len(ranges))],
            pages=[table.ctypes.data for table in self._page_tables],
            backup=[backup.ctypes.data for backup in self._backups],
        )
        slot_count = min(sum(page_counts), MAX_SLOT_COUNT)
        plane_shape = slot_count, shadow_pages.PAGE_GRANULE_COUNT, shadow_pages.RECORD_LENGTH
        self._records = np.empty((shadow_pages.PLANE_COUNT, *plane_shape), np.int64)
        self._headers = np.empty((slot_count, shadow_pages.HEADER_LENGTH), np.int64)
        fence_row_count = min(fenced_cluster_count, MAX_FENCE_TABLE_BYTES // (8 * (1 + clock_capacity)))
        allocator_state = self.allocate(2)  # apart from the fields that every access reads
        self._time = self.allocate(1)
        self.record = self.allocate(1, dtype=state.GlobalShadow.dtype)
        set_fields(
            self.record,
            record_accesses=global_races.record_accesses.address,
            arrays=self.arrays.ctypes.data,
            lock=allocator_state.ctypes.data,
            allocation_count=allocator_state[1:].ctypes.data,
            slot_count=slot_count,
            recycled_slot_count=-(-slot_count // RECYCLED_SLOT_FRACTION),
            headers=self._headers.ctypes.data,
            records=self._records.ctypes.data,
            plane_bytes=self._records.strides[0],
            time=self._time.ctypes.data,
            fence_rows=self.allocate(fence_row_count, 1 + clock_capacity).ctypes.data,
            fence_row_count=fence_row_count,
        )

    def complete_grid_barrier(self) -> None:
        """Order every recorded access before all later ones."""
        self._time += 1
        self.record["grid_barrier_time"] = self._time

    def restore_memory(self) -> None:
        """Give each page that the launch wrote its original contents."""
        for array, page_table, backup in zip(self.arrays, self._page_tables, self._backups, strict=True):
            start = int(array["start"])
            shift = int(array["granule_shift"]) + shadow_pages.PAGE_SHIFT
            pages = np.flatnonzero(page_table)
            pages = pages[(page_table[pages] & shadow_pages.BACKED_UP) != 0] + (start >> shift)
            run_starts = pages[np.diff(pages, prepend=-2) > 1]
            run_ends = pages[np.diff(pages, append=0) != 1] + 1
            for first_page, end_page in zip(run_starts.tolist(), run_ends.tolist(), strict=True):
                low = max(first_page << shift, start)
                high = min(end_page << shift, int(array["end"]))
                ctypes.memmove(low, backup.ctypes.data + low - start, high - low)
