"""A simulated GPU's attributes, and the limits that they put on a kernel."""

import functools

from numba.cuda.cudadrv.driver import FuncAttr

from tensorcore.jit import cubin
from tensorcore.target import KIB, DeviceProperties

WARP_SIZE = 32
_SCHEDULER_COUNT = 4  # Each has a quarter of a multiprocessor's registers.
_REGISTER_COUNT = 64 * KIB
_REGISTER_GRANULARITY = 8  # for each thread


@functools.cache
def list_device_attributes(gpu: DeviceProperties) -> dict[str, int]:
    """Return the values of `CU_DEVICE_ATTRIBUTE_*`. The memory's clock rate and bus width are left out."""
    from tensorcore.simulator.execution import launch
    from tensorcore.simulator.timing.parameters import get_initial_parameters

    parameters = get_initial_parameters(gpu.name)
    max_thread_count, max_block_count = launch.RESIDENCY_LIMITS[gpu.name]
    present_features = (
        "ASYNC_ENGINE_COUNT CAN_MAP_HOST_MEMORY CONCURRENT_KERNELS CONCURRENT_MANAGED_ACCESS COOPERATIVE_LAUNCH "
        "GPU_OVERLAP MANAGED_MEMORY UNIFIED_ADDRESSING"
    )
    zero_attributes = (
        "COMPUTE_MODE ECC_ENABLED INTEGRATED KERNEL_EXEC_TIMEOUT MULTI_GPU_BOARD PAGEABLE_MEMORY_ACCESS PCI_BUS_ID "
        "PCI_DEVICE_ID PCI_DOMAIN_ID TCC_DRIVER"
    )
    return {
        **dict.fromkeys(present_features.split(), 1),
        **dict.fromkeys(zero_attributes.split(), 0),
        **{f"MAX_BLOCK_DIM_{axis}": size for axis, size in zip("XYZ", launch.MAX_BLOCK_SHAPE, strict=True)},
        **{f"MAX_GRID_DIM_{axis}": size for axis, size in zip("XYZ", launch.MAX_GRID_SHAPE, strict=True)},
        "CLOCK_RATE": round(parameters.clock_hertz / 1000),
        "CLUSTER_LAUNCH": int(gpu.max_cluster_size > 1),
        "COMPUTE_CAPABILITY_MAJOR": gpu.capability[0],
        "COMPUTE_CAPABILITY_MINOR": gpu.capability[1],
        "L2_CACHE_SIZE": round(parameters.l2_bytes),
        "MAX_BLOCKS_PER_MULTIPROCESSOR": max_block_count,
        "MAX_REGISTERS_PER_BLOCK": _REGISTER_COUNT,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": _REGISTER_COUNT,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 * KIB,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.max_shared_bytes,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": gpu.multiprocessor_shared_bytes,
        "MAX_THREADS_PER_BLOCK": launch.MAX_BLOCK_THREADS,
        "MAX_THREADS_PER_MULTIPROCESSOR": max_thread_count,
        "MULTIPROCESSOR_COUNT": gpu.multiprocessor_count,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": gpu.multiprocessor_shared_bytes - gpu.max_shared_bytes,
        "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": {(7, 5): 32, (8, 9): 64}.get(gpu.capability, 2),
        "TOTAL_CONSTANT_MEMORY": 64 * KIB,
        "WARP_SIZE": WARP_SIZE,
    }


def get_max_warp_count(register_count: int) -> int:
    """Return the warps that fit in a multiprocessor's registers, if each thread uses `register_count`."""
    warp_register_count = WARP_SIZE * _REGISTER_GRANULARITY * max(-(-register_count // _REGISTER_GRANULARITY), 1)
    return _SCHEDULER_COUNT * (_REGISTER_COUNT // _SCHEDULER_COUNT // warp_register_count)


@functools.cache
def make_function_attributes(gpu: DeviceProperties, machine_code: bytes, entry: str) -> FuncAttr:
    usage = cubin.read_resource_usage(machine_code, entry)
    max_thread_count = min(
        list_device_attributes(gpu)["MAX_THREADS_PER_BLOCK"], WARP_SIZE * get_max_warp_count(usage.register_count)
    )
    return FuncAttr(
        regs=usage.register_count,
        shared=usage.shared_bytes,
        local=usage.local_bytes,
        const=usage.constant_bytes,
        maxthreads=min(usage.max_thread_count or max_thread_count, max_thread_count),
    )


def get_resident_block_count(gpu: DeviceProperties, kernel: FuncAttr, thread_count: int, dynamic_bytes: int) -> int:
    """Return the blocks of a kernel that fit in one multiprocessor."""
    attributes = list_device_attributes(gpu)
    if thread_count > kernel.maxthreads:
        return 0
    max_warp_count = min(attributes["MAX_THREADS_PER_MULTIPROCESSOR"] // WARP_SIZE, get_max_warp_count(kernel.regs))
    shared_bytes = kernel.shared + dynamic_bytes + attributes["RESERVED_SHARED_MEMORY_PER_BLOCK"]
    return min(
        attributes["MAX_BLOCKS_PER_MULTIPROCESSOR"],
        max_warp_count // -(-thread_count // WARP_SIZE),
        gpu.multiprocessor_shared_bytes // max(shared_bytes, 1),
    )
