"""Runs Numba's front end, from Python bytecode to LLVM IR, with no GPU."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.cuda import compiler, dispatcher, types
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.cudadrv.linkable_code import LinkableCode

from tensorcore.jit.module import FRONTEND_CAPABILITY, Module
from tensorcore.jit.numba_compat import ArgumentTypes, Kernel, list_declared_signatures
from tensorcore.jit.shared_memory import assign_offsets
from tensorcore.jit.tensor_map_type import pass_tensor_maps_by_value

#: Set in a process that rebuilds a faulting kernel: every function gets line numbers, and nothing is linked.
force_line_info = False

_DEFINITION = re.compile(r'^define [^@]*@"([^"]+)"', re.MULTILINE)
#: Under `debug=True`, a kernel stores the thread and the block that raised an exception.
_EXCEPTION_STORE = re.compile(r'\bstore(?= i32 .*__(?:tid|ctaid)[xyz]__")')
_DECLARATION = re.compile(r'^declare [^@]*@"([^"]+)"', re.MULTILINE)


def translate_kernel(kernel: Kernel, signature: ArgumentTypes) -> Module:
    """Type and lower a kernel, with the options of its `@cuda.jit`.

    A declared signature was compiled where the kernel was defined, with the globals that it had there.
    """
    options = kernel.targetoptions
    debug = bool(options.get("debug"))
    declared = kernel.overloads.get(signature) if list_declared_signatures(kernel) and not force_line_info else None
    if declared and not debug:
        return _make_module(declared.entry_name, declared.library, options)
    with compile_without_driver():
        result = dispatcher.compile_cuda(
            kernel.py_func,
            types.void,
            signature,
            debug=debug,
            lineinfo=bool(options.get("lineinfo")),
            fastmath=bool(options.get("fastmath")),
            nvvm_options=_get_nvvm_options(options),
            cc=FRONTEND_CAPABILITY,
        )
        entry = result.library.get_function(result.fndesc.llvm_func_name)
        if debug:
            _insert_exception_traps(entry)
        compiler.kernel_fixup(entry, debug=False)
        nvvm.set_launch_bounds(entry, options.get("launch_bounds"))
        pass_tensor_maps_by_value(entry)
        return _make_module(entry.name, result.library, options)


def translate_device_function(function: Kernel, signature: ArgumentTypes) -> Module:
    """Type and lower a device function. Every later call converts its arguments to `signature` and uses this code."""
    with compile_without_driver():
        result = function.compile_device(signature)
        function.disable_compile()
        return _make_module(result.fndesc.llvm_func_name, result.library, function.targetoptions)


def make_kernel_module(library: CUDACodeLibrary) -> Module:
    """Return the code of a kernel that Numba's own dispatcher has compiled."""
    nvvm_options = library._nvvm_options
    options = {
        "fastmath": nvvm_options.get("fastmath"),
        "opt": nvvm_options.get("opt", True),
        "max_registers": library._max_registers,
    }
    module = _make_module(library._entry_name, library, options)
    # Only the host reads these variables, so link-time optimization would delete them.
    kernel_text = _EXCEPTION_STORE.sub("store volatile", module.llvm_modules[0])
    return replace(module, llvm_modules=[kernel_text, *module.llvm_modules[1:]])


@contextmanager
def compile_without_driver() -> Iterator[None]:
    """Hold the compiler's lock, and answer the driver query that Numba makes for every device function."""
    with global_compiler_lock:
        get_current_device = dispatcher.get_current_device
        compile_cuda = dispatcher.compile_cuda
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=FRONTEND_CAPABILITY)
        if force_line_info:
            dispatcher.compile_cuda = functools.partial(_compile_with_line_info, compile_cuda)
        try:
            yield
        finally:
            dispatcher.get_current_device = get_current_device
            dispatcher.compile_cuda = compile_cuda


def _compile_with_line_info(compile_cuda: Callable[..., object], *args: object, **options: object) -> object:
    return compile_cuda(*args, **options | {"lineinfo": not options["debug"]})


def _get_nvvm_options(options: dict[str, Any]) -> dict[str, Any]:
    return {"fastmath": bool(options.get("fastmath")), "opt": 3 if options.get("opt", True) else 0}


def _sort_modules(modules: list[str]) -> list[str]:
    """Order LLVM modules by first use, as NVVM needs. Numba's own order differs between processes."""
    unvisited = {name: text for text in dict.fromkeys(modules) for name in _DEFINITION.findall(text)}
    ordered = modules[:1]
    for text in ordered:
        ordered += [unvisited.pop(name) for name in _DECLARATION.findall(text) if name in unvisited]
    return list(dict.fromkeys(ordered))


def _make_module(entry: str, library: CUDACodeLibrary, options: dict[str, Any]) -> Module:
    files = map(LinkableCode.from_path_or_obj, {*library._linking_files, *options.get("link", ())})
    llvm_modules, shared_bytes = assign_offsets(library.name, _sort_modules(library.llvm_strs))
    return Module(
        entry=entry,
        llvm_modules=llvm_modules,
        shared_bytes=shared_bytes,
        linked_files=sorted(set(map(_read_linked_file, files))),
        options=_get_nvvm_options(options) | {"max_registers": options.get("max_registers")},
        cooperative=library.use_cooperative,
        captured_arrays=tuple(library.referenced_objects.values()),
    )


def _read_linked_file(file: LinkableCode) -> tuple[str, str]:
    file_format = file.default_name.strip(">").rpartition("-")[2]  # from a name such as "<unnamed-cu>"
    return file_format, file.data if isinstance(file.data, str) else file.data.decode("latin-1")


def _insert_exception_traps(entry: ir.Function) -> None:
    """Under `debug=True` a failed `assert` or a `raise` returns a positive status: stop the kernel there."""
    text = "{.reg .pred failed; setp.gt.s32 failed, $0, 0; @failed trap;}"
    trap = ir.InlineAsm(ir.FunctionType(ir.VoidType(), [ir.IntType(32)]), text, "r", side_effect=True)
    for block in entry.blocks:
        if isinstance(block.terminator, ir.Ret):
            status = block.terminator.operands[0]
            builder = ir.IRBuilder(block)
            builder.debug_metadata = block.terminator.metadata.get("dbg")
            builder.position_before(block.terminator)
            builder.call(trap, [status])
