"""Records what an H100 computes for each case: `python -m tests.simulator.execution.record`."""

import ctypes
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import Linker, LinkerOptions, ObjectCode

from tests.simulator.execution.scalar_cases import SCALAR_FORMS, make_scalar_case
from tests.simulator.execution.warp_cases import WARP_CASES

RECORDINGS = Path(__file__).with_name("h100.json")


def make_all_cases():
    return {text: make_scalar_case(text, *ptx_types) for text, ptx_types in SCALAR_FORMS.items()} | WARP_CASES


def compute_digest(data):
    return hashlib.sha256(bytes(data)).hexdigest()[:12]


def assemble_cubin(case):
    return Linker(ObjectCode.from_ptx(case.ptx.encode()), options=LinkerOptions(arch="sm_90a")).link("cubin").code


def _check_status(error, *results):
    assert error == 0, error
    return results[0] if results else None


def _encode_tensor_map(mode, address, itemsize, shape, strides, swizzle, box=None, steps=None, **im2col):
    data_type = cu.CUtensorMapDataType({1: 0, 2: 1, 4: 2}[itemsize])
    sizes = [*map(cu.cuuint64_t, shape)], [*map(cu.cuuint64_t, strides or (0,))]
    if mode == "tiled":
        encode = cu.cuTensorMapEncodeTiled
        window = [[*map(cu.cuuint32_t, box)]]
    else:
        encode = cu.cuTensorMapEncodeIm2col
        window = [[*im2col["lower"]], [*im2col["upper"]]]
        window += [im2col["channels"], im2col["pixels"]]
    modes = cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle((0, 32, 64, 128).index(swizzle))
    modes += cu.CUtensorMapL2promotion(0), cu.CUtensorMapFloatOOBfill(0)
    steps = [*map(cu.cuuint32_t, steps or [1] * len(shape))]
    tensor_map = _check_status(*encode(data_type, len(shape), address, *sizes, *window, steps, *modes))
    return ctypes.string_at(tensor_map.getPtr(), 128)


def run_on_gpu(case, cubin):
    import cupy

    arrays = {"input": cupy.asarray(case.input), "output": cupy.zeros(case.output_word_count, np.uint32)}
    tensor_map = bytes(128)
    if case.tensor_map:
        mode, name, geometry = case.tensor_map
        tensor_map = _encode_tensor_map(mode, arrays[name].data.ptr, **geometry)
    kernel = _check_status(*cu.cuModuleGetFunction(_check_status(*cu.cuModuleLoadData(bytes(cubin))), b"test"))
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _check_status(*cu.cuFuncSetAttribute(kernel, attribute, case.shared_bytes))
    cluster = cu.CUlaunchAttribute()
    config = cu.CUlaunchConfig()
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = case.cluster_size
    cluster.value.clusterDim.y = 1
    cluster.value.clusterDim.z = 1
    config.gridDimX = case.block_count
    config.gridDimY = 1
    config.gridDimZ = 1
    config.blockDimX = case.thread_count
    config.blockDimY = 1
    config.blockDimZ = 1
    config.sharedMemBytes = case.shared_bytes
    config.attrs = [cluster]
    config.numAttrs = int(case.cluster_size > 1)
    values = [ctypes.create_string_buffer(tensor_map), *(ctypes.c_uint64(x.data.ptr) for x in arrays.values())]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _check_status(*cu.cuLaunchKernelEx(config, kernel, ctypes.addressof(pointers), 0))
    return arrays["output"].get()


def main():
    cases = make_all_cases()
    with ThreadPoolExecutor() as pool:
        outputs = map(run_on_gpu, cases.values(), pool.map(assemble_cubin, cases.values()))
        digests = {name: compute_digest(output.data) for name, output in zip(cases, outputs, strict=True)}
    RECORDINGS.write_text(json.dumps({"version": 1, "digests": digests}, indent=0) + "\n")


if __name__ == "__main__":
    main()
