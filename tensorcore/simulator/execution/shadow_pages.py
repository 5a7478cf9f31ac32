"""The pages of global memory's shadow, which all CPU threads share. `shadow_memory` allocates them.

Only arrays that the launch writes are tracked. A page of 64 granules gets a slot of records on first use, and slots
are recycled when all are taken. Each page has a lock.
"""

from __future__ import annotations

from tensorcore.simulator.execution import state
from tensorcore.simulator.execution.intrinsics import (
    as_int64_pointer,
    copy_bytes,
    fetch_or,
    get_address,
    prefetch_for_write,
    store_release,
    yield_thread,
)
from tensorcore.simulator.execution.native import Int64Pointer, Register, inline_function
from tensorcore.simulator.execution.state import ArrayShadow, GlobalShadow

# Values of `ArrayShadow.granule_shift` for an array that is not tracked.
UNUSED = -1
READ_ONLY = -2
MAX_GRANULE_BYTES = 16
PAGE_SHIFT = 6  # a page has one granule for each bit of a mask
PAGE_GRANULE_COUNT = 1 << PAGE_SHIFT

# The fields of a page table entry. Its slot is the slot's index plus 1, or 0.
LOCKED = 1
BACKED_UP = 2
SLOT_SHIFT = 2

# A granule has one record in each plane. Strong writes have their own, so that they do not hide an initialization.
WEAK_WRITE, STRONG_WRITE, LATEST_READ, DISTANT_READ, PLANE_COUNT = range(5)
# A slot's header has each plane's mask of valid records, then the address of the page table entry that owns it.
OWNER = PLANE_COUNT
HEADER_LENGTH = 8
RECORD_LENGTH = 2  # a stamp and an origin


@inline_function
def _lock(word: Int64Pointer) -> int:
    """Set the LOCKED bit of `word`, and return its other bits. Storing them back releases the lock."""
    value = fetch_or(word, LOCKED)
    while value & LOCKED:
        yield_thread()
        value = fetch_or(word, LOCKED)
    return value


@inline_function
def track_array(shadow: GlobalShadow, array: ArrayShadow, granule_shift: int, access: int) -> bool:
    """Update the array's state for an access. Return False if earlier accesses should have been tracked otherwise."""
    if array.granule_shift == UNUSED:
        _lock(shadow.lock)
        if array.granule_shift == UNUSED:
            array.granule_shift = granule_shift if access == state.WRITE else READ_ONLY
        store_release(shadow.lock, 0)
    return access == state.READ if array.granule_shift == READ_ONLY else array.granule_shift <= granule_shift


@inline_function
def get_header(shadow: GlobalShadow, slot: int) -> Int64Pointer:
    return as_int64_pointer(shadow.headers + 8 * HEADER_LENGTH * slot)


@inline_function
def _allocate_slot(shadow: GlobalShadow, page: Int64Pointer) -> int:
    """Assign an empty slot to the locked `page`. When all are taken, take one from another page."""
    _lock(shadow.lock)
    slot = shadow.allocation_count[0]
    shadow.allocation_count[0] += 1
    if slot >= shadow.slot_count:
        slot = shadow.slot_count - 1 - slot % shadow.recycled_slot_count
        owner = as_int64_pointer(get_header(shadow, slot)[OWNER])
        store_release(owner, _lock(owner) & BACKED_UP)
    header = get_header(shadow, slot)
    header[OWNER] = get_address(page)
    for plane in range(PLANE_COUNT):
        header[plane] = 0
    store_release(shadow.lock, 0)
    return slot


@inline_function
def open_page(shadow: GlobalShadow, array: ArrayShadow, page: Int64Pointer, pointer: int, access: int) -> int:
    """Lock the page of `pointer`, give it a slot, and back it up before its first write. Return its new entry."""
    entry = _lock(page)
    if entry >> SLOT_SHIFT == 0:
        entry |= (_allocate_slot(shadow, page) + 1) << SLOT_SHIFT
    if access == state.WRITE and not entry & BACKED_UP:
        page_bytes = PAGE_GRANULE_COUNT << array.granule_shift
        start = max(pointer & -page_bytes, array.start)
        end = min((pointer & -page_bytes) + page_bytes, array.end)
        copy_bytes(array.backup + start - array.start, start, end - start)
        entry |= BACKED_UP
    return entry


@inline_function
def get_record(shadow: GlobalShadow, plane: int, index: int) -> Int64Pointer:
    return as_int64_pointer(shadow.records + plane * shadow.plane_bytes + 8 * RECORD_LENGTH * index)


@inline_function
def get_page(array: ArrayShadow, address: int) -> int:
    """Return the address of the page table entry for `address`."""
    shift = array.granule_shift + PAGE_SHIFT
    return array.pages + 8 * ((address >> shift) - (array.start >> shift))


@inline_function
def get_record_index(array: ArrayShadow, entry: int, address: int) -> int:
    granule = (address >> array.granule_shift) & (PAGE_GRANULE_COUNT - 1)
    return (((entry >> SLOT_SHIFT) - 1) << PAGE_SHIFT) | granule


@inline_function
def prefetch_records(shadow: GlobalShadow, array: ArrayShadow, pointers: Register, mask: int, plane: int) -> None:
    """Overlap the cache misses of a scattered access, which the page locks would serialize."""
    for lane in range(32):
        if (mask >> lane) & 1:
            page = as_int64_pointer(get_page(array, pointers[lane]))
            index = get_record_index(array, page[0], pointers[lane])
            prefetch_for_write(as_int64_pointer(pointers[lane]))
            prefetch_for_write(page)
            prefetch_for_write(get_header(shadow, index >> PAGE_SHIFT))
            prefetch_for_write(get_record(shadow, plane, index))


@inline_function
def close_page(page: int, entry: int) -> None:
    """Unlock the page whose table entry is at address `page`, unless that is 0."""
    if page:
        store_release(as_int64_pointer(page), entry)
