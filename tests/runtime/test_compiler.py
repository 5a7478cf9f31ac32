import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda, types

from tensorcore import cache, ptx, workers
from tensorcore.cli.workloads import list_compile_requests, plan_convolution, plan_product
from tensorcore.jit import compiler, fingerprint, frontend, linker, numba_compat, toolchain
from tensorcore.ptx import sync
from tensorcore.runtime.inspection import resolve_target

SIGNATURE = (types.int32[::1],)

# Each route takes the constant VALUE to the kernel in another way.
ROUTES = {
    "global": "def get_value():\n    return VALUE\nget_value = cuda.jit(device=True)(get_value)",
    "closure": "get_value = cuda.jit(device=True)((lambda value: lambda: value)(VALUE))",
    "default": "get_value = cuda.jit(device=True)(lambda value=VALUE: value)",
    "array": "TABLE = np.array([0, VALUE])\nget_value = cuda.jit(device=True)(lambda: TABLE[1])",
    "exec": "scope = {}\nexec(f'def f(): return {VALUE}', scope)\nget_value = cuda.jit(device=True)(scope['f'])",
    "overload": "def get_value(): ...\noverload(get_value, target='cuda')(lambda: lambda: VALUE)",
    "environment": (
        "os.environ['ROUTE_VALUE'] = str(VALUE)\n@intrinsic\ndef get_value(context):\n"
        "    return types.int32(), lambda c, *_: c.get_constant(types.int32, int(os.environ['ROUTE_VALUE']))"
    ),
}
HEADER = """import os
import numpy as np
from numba import cuda, types
from numba.cuda.extending import intrinsic, overload
"""
KERNEL = """from numba import cuda
import wave

@cuda.jit
def kernel(out):
    out[0] = wave.get_value()
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORCORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def compile_from_files(empty_cache, tmp_path, monkeypatch):
    """Builds the kernel from its files, with nothing left in memory. Returns its PTX, and whether the linker ran."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("ROUTE_VALUE", "0")
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    (tmp_path / "main.py").write_text(KERNEL)
    link_calls = []
    link = linker.link_module
    monkeypatch.setattr(linker, "link_module", lambda *arguments: link_calls.append(arguments) or link(*arguments))

    def build_kernel(value=71234, route="global"):
        (tmp_path / "wave.py").write_text(f"{HEADER}VALUE = {value}\n{ROUTES[route]}\n")  # named as a standard module
        link_calls.clear()
        kernel = runpy.run_path(tmp_path / "main.py", run_name="main")["kernel"]
        del sys.modules["wave"]
        return compiler.compile_kernel(compiler.CompileRequest(kernel, SIGNATURE, "sm_80", "ptx")).code, bool(
            link_calls
        )

    return build_kernel


def run_script(source, directory, **options):
    (directory / "script.py").write_text(source)
    result = subprocess.run([sys.executable, directory / "script.py"], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("route", ROUTES)
def test_the_cache_hits_until_something_is_edited(compile_from_files, route):
    code, linked = compile_from_files(71234, route)
    assert b"71234" in code and linked
    assert compile_from_files(71234, route) == (code, False)
    assert b"71567" in compile_from_files(71567, route)[0]


@given(st.lists(st.tuples(st.integers(71000, 71003), st.sampled_from(sorted(ROUTES))), min_size=2, max_size=3))
def test_any_sequence_of_edits_gives_the_latest_value(compile_from_files, edits):
    for value, route in edits:
        assert str(value).encode() in compile_from_files(value, route)[0]


def test_a_global_changed_between_specializations_does_not_poison_the_cache(empty_cache):
    def define_kernel():
        scope = {"SCALE": 71002}
        exec("def scale(x):\n    x[0] = SCALE", scope)
        return scope, cuda.jit(scope["scale"])

    def build_ptx(kernel, dtype):
        return compiler.compile_kernel(compiler.CompileRequest(kernel, (dtype[::1],), "sm_80", "ptx")).code

    scope, kernel = define_kernel()
    build_ptx(kernel, types.int32)
    scope["SCALE"] = 71003
    assert b"71003" in build_ptx(kernel, types.int64)
    assert b"71002" in build_ptx(define_kernel()[1], types.int64)


def test_a_linked_header_is_never_cached(empty_cache, tmp_path):
    source = (
        f'#include "{tmp_path}/value.h"\nextern "C" __device__ int get_value(int* out) {{ *out = VALUE; return 0; }}'
    )
    for value in 71234, 71567:
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        get_value = cuda.declare_device("get_value", "int32()", link=cuda.CUSource(source, "value.cu"))

        @cuda.jit
        def kernel(out):
            out[0] = get_value()  # noqa: B023

        assert (
            str(value).encode()
            in compiler.compile_kernel(compiler.CompileRequest(kernel, SIGNATURE, "sm_80", "ptx")).code
        )


def test_a_truncated_entry_is_rebuilt(compile_from_files):
    compile_from_files()
    for entry in cache.get_directory().iterdir():
        entry.write_bytes(entry.read_bytes()[:-20])
    code, linked = compile_from_files()
    assert b"71234" in code and linked


def test_an_unwritable_cache_only_costs_time(compile_from_files, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORCORE_CACHE", str(tmp_path / "file" / "cache"))
    assert b"71234" in compile_from_files()[0]
    assert compile_from_files()[1]


def test_writers_may_race(empty_cache):
    def write_and_read(index):
        cache.write_entry("entry", bytes([index]) * 100_000)
        return cache.read_entry("entry")

    with ThreadPoolExecutor(8) as pool:
        assert all(len(set(entry)) == 1 and len(entry) == 100_000 for entry in pool.map(write_and_read, range(64)))


def test_the_least_recently_used_entries_are_evicted(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    names = [f"kernel-{index:032x}.json" for index in range(4)]
    for index, name in enumerate(["notes.json", *names[:3]]):
        cache.write_entry(name, bytes(1000))
        os.utime(cache.get_directory() / name, (index, index))
    cache.read_entry(names[0])
    cache.write_entry(names[3], bytes(1000))
    assert {path.name for path in cache.get_directory().iterdir()} == {"notes.json", names[0], names[2], names[3]}


def list_library_requests(architecture):
    from tensorcore.ops.elementwise import copy as copy_planner
    from tensorcore.runtime.plan import Plan

    plan = Plan(resolve_target("a100"))
    for dtype in np.float32, np.float64, np.int8:
        copy_planner.plan_copy(plan, plan.empty((3, 5), dtype).T, plan.empty((5, 3), dtype))
    return [launch.make_compile_request(architecture, "ptx") for launch in plan.launches]


def test_library_kernels_skip_the_front_end(empty_cache, monkeypatch):
    monkeypatch.setattr(compiler, "_binaries", {})
    monkeypatch.setattr(compiler, "_modules", {})
    monkeypatch.setattr(numba_compat, "list_extensions", list)  # Other tests overload built-in functions.
    compiler.compile_kernels(requests := list_library_requests("sm_80"))
    expected = [compiler.compile_kernel(request) for request in requests]
    compiler._binaries.clear()
    compiler._modules.clear()
    monkeypatch.setattr(frontend, "translate_kernel", None)
    assert [compiler.compile_kernel(request) for request in list_library_requests("sm_80")] == expected
    assert b".target sm_120" in compiler.compile_kernel(list_library_requests("sm_120")[0]).code


def test_a_worker_computes_the_same_source_keys(monkeypatch):
    """Otherwise its work is discarded, and the kernels compile one after another."""
    monkeypatch.setattr(numba_compat, "list_extensions", list)
    workloads = [partial(plan_convolution, "fp16", (1, count, 16, 16, 64, 3)) for count in (3, 64, 128)]
    workloads += [partial(plan_product, precision, True, (256, 256, 256)) for precision in ("int8", "fp32")]
    targets = map(resolve_target, ("h100", "a100", "t4"))
    kernels = [request.kernel for target in targets for request in list_compile_requests(workloads, target)]
    expected = list(map(fingerprint.compute_source_key, kernels))
    with workers.Worker() as worker:
        actual = [worker.run_task(partial(fingerprint.compute_source_key, kernel)) for kernel in kernels]
    assert all(expected) and actual == expected


def test_a_library_function_has_no_source_key_once_a_constant_changes(monkeypatch):
    monkeypatch.setattr(numba_compat, "list_extensions", list)
    assert fingerprint.compute_source_key(ptx.mbarrier_wait)
    monkeypatch.setattr(sync, "mbarrier_try_wait", ptx.add)
    assert fingerprint.compute_source_key(ptx.mbarrier_wait) is None


def test_a_users_overload_of_a_shared_function_disables_source_keys(tmp_path):
    source = """import math
from numba.cuda.extending import overload
from tensorcore import ptx
from tensorcore.jit.fingerprint import compute_source_key
print(compute_source_key(ptx.to_bf16) is None)
overload(math.tanh, target="cuda")(lambda value: None)
print(compute_source_key(ptx.to_bf16) is None)
"""
    assert run_script(source, tmp_path) == ["False", "True"]


FAULT_SCRIPT = """import multiprocessing
import numpy as np
from numba import cuda
import tensorcore as tc

@cuda.jit
def write_past_end(x):
    x[5] = 1

def report_fault():
    try:
        with tc.simulate():
            write_past_end[1, 1](np.zeros(1, np.float32))
    except Exception as error:
        return f"{type(error).__name__} {error.line}"

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply(report_fault))
"""


def test_a_fault_in_a_pool_worker_has_its_line_and_nothing_is_imported_from_the_working_directory(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "numpy.py").write_text("open('imported', 'w')")
    assert run_script(FAULT_SCRIPT, tmp_path, cwd=tmp_path / "data") == ["OutOfBoundsError", "8"]
    assert not (tmp_path / "data" / "imported").exists()


def test_damaged_simulator_handlers_are_recompiled(empty_cache, tmp_path):
    source = """from tensorcore.simulator.execution.native import Handler
def increment(value: "int") -> "int":
    return value + 1
import ctypes
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(Handler(increment).address)(41))
"""
    assert run_script(source, tmp_path) == ["42"]
    (entry,) = cache.get_directory().glob("*.nbc")
    entry.write_bytes(b"")
    assert run_script(source, tmp_path) == ["42"]


def test_an_older_linker_in_this_process_is_avoided_in_a_worker(compile_from_files, monkeypatch):
    monkeypatch.setattr(toolchain.nvjitlink, "version", lambda: (11, 8))
    code, linked_in_process = compile_from_files()
    assert b"71234" in code and not linked_in_process


def test_an_outdated_linker_is_reported_with_its_fix(monkeypatch):
    assert toolchain.get_toolchain_problem() is None
    monkeypatch.setattr(toolchain.nvjitlink, "version", lambda: (11, 8))
    with pytest.raises(toolchain.ToolchainError, match=r"nvJitLink 11\.8 cannot link .* pip install"):
        compiler._link_in_process(None, "sm_80", "ptx")
