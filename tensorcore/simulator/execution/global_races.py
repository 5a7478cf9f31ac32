"""The race check of global memory: compares each access with the records of the previous ones, and adds its own."""

from __future__ import annotations

from tensorcore.simulator.execution import races, state
from tensorcore.simulator.execution.addresses import find_range, is_shared
from tensorcore.simulator.execution.global_order import ORDERED, get_distance, make_origin
from tensorcore.simulator.execution.intrinsics import (
    as_int64_pointer,
    find_first_set,
    get_element,
    load_unsigned,
    reduce_max,
    reduce_min,
    store_unsigned,
)
from tensorcore.simulator.execution.native import Handler, Int64Pointer, Register, inline_function
from tensorcore.simulator.execution.shadow_pages import (
    DISTANT_READ,
    LATEST_READ,
    MAX_GRANULE_BYTES,
    PAGE_GRANULE_COUNT,
    PAGE_SHIFT,
    PLANE_COUNT,
    READ_ONLY,
    RECORD_LENGTH,
    STRONG_WRITE,
    WEAK_WRITE,
    close_page,
    get_header,
    get_page,
    get_record,
    get_record_index,
    open_page,
    prefetch_records,
    track_array,
)
from tensorcore.simulator.execution.state import GlobalShadow, Warp, record_fault

THREAD_MASK = (races.AGENT_MASK << races.AGENT_SHIFT) | races.LANE_MASK  # of a stamp
PREFETCH_THRESHOLD = 1 << 16  # the granules that the lanes of a scattered access span


@inline_function
def _are_bytes_equal(first: int, second: int, size_bytes: int) -> bool:
    word_bytes = min(size_bytes, 8)
    last = size_bytes - word_bytes
    return load_unsigned(first, word_bytes) == load_unsigned(second, word_bytes) and (
        load_unsigned(first + last, word_bytes) == load_unsigned(second + last, word_bytes)
    )


@inline_function
def _store_values(address: int, size_bytes: int, count: int, values: int, value_stride: int) -> None:
    word_bytes = min(size_bytes, 8)
    for offset in range(0, size_bytes, 8):
        for i in range(count):
            word = load_unsigned(values + i * value_stride + offset, word_bytes)
            store_unsigned(address + i * size_bytes + offset, word_bytes, word)


@inline_function
def _keep_distant_read(warp: Warp, header: Int64Pointer, index: int, stamp: int) -> None:
    """Before the latest read is replaced, keep whichever earlier read is less likely to become ordered."""
    shadow = warp.cluster.launch.global_shadow
    bit = 1 << (index & (PAGE_GRANULE_COUNT - 1))
    latest = get_record(shadow, LATEST_READ, index)
    distant = get_record(shadow, DISTANT_READ, index)
    distance = get_distance(warp, latest, stamp)
    if distance != ORDERED and not (header[DISTANT_READ] & bit and get_distance(warp, distant, stamp) > distance):
        distant[0] = latest[0]
        distant[1] = latest[1]
        header[DISTANT_READ] |= bit


@inline_function
def _get_plane(stamp: int, access: int) -> int:
    return LATEST_READ if access == state.READ else STRONG_WRITE if stamp & races.STRONG else WEAK_WRITE


@inline_function
def _write_records(shadow: GlobalShadow, plane: int, index: int, count: int, stamp: int, origin: int) -> None:
    """Record the accesses of `count` consecutive lanes to consecutive granules."""
    records = get_record(shadow, plane, index)
    for i in range(count):
        records[RECORD_LENGTH * i] = stamp + i
        records[RECORD_LENGTH * i + 1] = origin
    get_header(shadow, index >> PAGE_SHIFT)[plane] |= ((1 << count) - 1) << (index & (PAGE_GRANULE_COUNT - 1))


@inline_function
def _record_if_private(shadow: GlobalShadow, index: int, count: int, stamp: int, origin: int, access: int) -> bool:
    """Record `count` consecutive lanes' accesses and return True, unless another thread has a record of a granule."""
    header = get_header(shadow, index >> PAGE_SHIFT)
    granule_mask = ((1 << count) - 1) << (index & (PAGE_GRANULE_COUNT - 1))
    for plane in range(PLANE_COUNT):
        if header[plane] & granule_mask:
            records = get_record(shadow, plane, index)
            difference = ~header[plane] & granule_mask
            for i in range(count):
                difference |= (records[RECORD_LENGTH * i] ^ (stamp + i)) & THREAD_MASK
                difference |= (records[RECORD_LENGTH * i + 1] ^ origin) & state.LOW_32_MASK
            if difference:
                return False
    _write_records(shadow, _get_plane(stamp, access), index, count, stamp, origin)
    return True


@inline_function
def _record_granule(
    warp: Warp, index: int, address: int, size_bytes: int, stamp: int, origin: int, access: int, value: int
) -> int:
    """Check and record an access to one granule. `value` is the address of the bytes that a store writes, or 0."""
    shadow = warp.cluster.launch.global_shadow
    header = get_header(shadow, index >> PAGE_SHIFT)
    bit = 1 << (index & (PAGE_GRANULE_COUNT - 1))
    is_written = (header[WEAK_WRITE] | header[STRONG_WRITE]) & bit
    if value and is_written and _are_bytes_equal(address, value, size_bytes):
        return 0  # Repeating the launch's last store changes no thread's result, so that store's record stands.
    for plane in range(PLANE_COUNT if access == state.WRITE else LATEST_READ):
        record = get_record(shadow, plane, index)
        if (
            header[plane] & bit
            and not record[0] & stamp & races.STRONG
            and get_distance(warp, record, stamp) != ORDERED
        ):
            warp.cluster.fault_origin = record[1]
            accesses = 2 * access + (plane < LATEST_READ)
            return record_fault(warp, 1 << (stamp & 31), state.GLOBAL_RACE, record[0], address, accesses)
    if access == state.READ and header[LATEST_READ] & bit:
        _keep_distant_read(warp, header, index, stamp)
    if access == state.READ and stamp & races.STRONG:
        header[STRONG_WRITE] &= ~bit  # a write happens before the strong read that observes it
    _write_records(shadow, _get_plane(stamp, access), index, 1, stamp, origin)
    return 0


@inline_function
def _count_coalesced_lanes(pointers: Register, sizes: Register, mask: int, size_bytes: int) -> int:
    """Return how many consecutive lanes, from the first of `mask`, access consecutive elements of `size_bytes`."""
    first_lane = find_first_set(mask)
    max_count = find_first_set(~(mask >> first_lane))
    count = 0
    while (
        count < max_count
        and pointers[first_lane + count] == pointers[first_lane] + count * size_bytes
        and sizes[first_lane + count] == size_bytes
    ):
        count += 1
    return count


@Handler
def record_accesses(
    warp: Warp, mask: int, pointers: Register, sizes: Register, stamp: int, access: int, values: int, value_stride: int
) -> int:
    """Check and record each lane's access, if it is to global memory. Handlers call this one by its address.

    Unless `values` is 0, a lane is about to store the bytes at `values + lane * value_stride`, and stores of equal
    bytes do not race. The bytes are stored here too, under the page's lock, so that memory matches the records.
    """
    launch = warp.cluster.launch
    shadow = launch.global_shadow
    low = reduce_min(pointers, mask)
    high = reduce_max(pointers, mask)
    if launch.global_range_count == 0 or (is_shared(warp, low) and is_shared(warp, high)):
        return 0
    array_index = find_range(launch.global_ranges, launch.global_range_count, low)
    array = get_element(shadow.arrays, array_index)
    is_one_array = array.start <= low and high < array.end
    if is_one_array and access == state.READ and array.granule_shift == READ_ONLY:
        return 0

    if is_one_array and array.granule_shift >= 0 and (high - low) >> array.granule_shift > PREFETCH_THRESHOLD:
        prefetch_records(shadow, array, pointers, mask, _get_plane(stamp, access))

    origin = make_origin(warp)
    open_address = 0  # of the locked page's table entry
    entry = 0
    count = 0
    status = 0
    remaining_mask = mask
    next_run_lane = 0 if is_one_array else 32
    while remaining_mask and not status:
        lane = find_first_set(remaining_mask)
        lane_mask = 1 << lane
        pointer = pointers[lane]
        end = pointer + (sizes[lane] & state.LOW_32_MASK)
        if not is_one_array:
            array_index = find_range(launch.global_ranges, launch.global_range_count, pointer)
            array = get_element(shadow.arrays, array_index)
            end = end if array.start <= pointer < array.end else pointer
        shift = find_first_set(pointer | end | MAX_GRANULE_BYTES)
        if pointer < end and not 0 <= array.granule_shift <= shift:
            close_page(open_address, entry)
            open_address = 0
            if not track_array(shadow, array, shift, access):
                return record_fault(warp, mask, state.UNTRACKED_ACCESS, array_index, shift, 0)
        shift = array.granule_shift
        address = pointer
        while shift >= 0 and address < end and not status:
            page = get_page(array, address)
            if page != open_address:
                close_page(open_address, entry)
                entry = open_page(shadow, array, as_int64_pointer(page), address, access)
                open_address = page
            index = get_record_index(array, entry, address)
            value = values + lane * value_stride + address - pointer if values else 0
            is_recorded = False
            if lane >= next_run_lane:  # The fast path: a coalesced access to elements that no other thread uses.
                count = _count_coalesced_lanes(pointers, sizes, remaining_mask, 1 << shift)
                count = min(count, PAGE_GRANULE_COUNT - (index & (PAGE_GRANULE_COUNT - 1)))
                next_run_lane = lane + count
                if count == 1:  # a constant count compiles to no loop
                    is_recorded = _record_if_private(shadow, index, 1, stamp | lane, origin, access)
                else:
                    is_recorded = count > 1 and _record_if_private(shadow, index, count, stamp | lane, origin, access)
            if is_recorded:
                lane_mask = ((1 << count) - 1) << lane
            else:
                count = 1
                status = _record_granule(warp, index, address, 1 << shift, stamp | lane, origin, access, value)
            if value:
                _store_values(address, 1 << shift, count, value, value_stride)
            address += 1 << shift
        remaining_mask &= ~lane_mask
    close_page(open_address, entry)
    return status
