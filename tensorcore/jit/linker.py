"""Compiles a module's LLVM IR and linked files for one architecture, with link-time optimization."""

from typing import Literal

from cuda.core import Linker, LinkerOptions, ObjectCode
from numba.cuda.cudadrv import nvrtc, nvvm
from numba.cuda.cudadrv.libs import get_cudalib

from tensorcore.jit import register_guards
from tensorcore.jit.module import Module

type OutputFormat = Literal["cubin", "ptx"]


@register_guards.report_failed_guards
def link_module(module: Module, architecture: str, output_format: OutputFormat) -> bytes:
    """Optimize a module and all that it links as one program."""
    if not module.llvm_modules:
        return _assemble_ptx(module.linked_files[0][1].encode("latin-1"), architecture, output_format)
    nvvm_options = module.options | {"arch": architecture.replace("sm", "compute"), "gen-lto": None}
    max_register_count = nvvm_options.pop("max_registers")
    # nvJitLink can crash on the variables in full debug information, and a fault needs only the lines.
    llvm_modules = [text.replace("Kind: FullDebug", "Kind: DebugDirectivesOnly") for text in module.llvm_modules]
    if any(file_format == "cu" for file_format, _ in module.linked_files):
        # nvJitLink requires one merge behavior for this module flag. NVRTC's is 1, and Numba's is 2.
        llvm_modules = [text.replace('2, !"Debug Info Version"', '1, !"Debug Info Version"') for text in llvm_modules]
    objects = [ObjectCode.from_ltoir(nvvm.compile_ir(llvm_modules, **nvvm_options))]
    ptx_functions = []
    for file_format, text in module.linked_files:
        if file_format == "cu":
            objects.append(nvrtc.compile(text, "linked.cu", _parse_architecture(architecture), ltoir=True)[0])
        elif file_format == "ptx" and output_format == "ptx":  # The linker prints only the code that it optimized.
            ptx_functions.append(text[text.index("\n", text.index(".address_size")) :])
        else:
            load_object = getattr(ObjectCode, "from_library" if file_format == "archive" else f"from_{file_format}")
            objects.append(load_object(text.encode("latin-1")))
    if module.cooperative and output_format == "cubin":
        objects.append(ObjectCode.from_library(get_cudalib("cudadevrt", static=True)))
    linker_options = LinkerOptions(
        arch=architecture,
        link_time_optimization=True,
        ptx=output_format == "ptx" or None,
        max_register_count=max_register_count,
        lineinfo=any("DICompileUnit" in text for text in module.llvm_modules) or None,
    )
    code = bytes(Linker(*objects, options=linker_options).link(output_format).code)
    return code.rstrip(b"\0") + "".join(ptx_functions).encode() if output_format == "ptx" else code


def _parse_architecture(architecture: str) -> tuple[int, int, str]:
    """Return the major and minor capability, and the suffix: (9, 0, "a") for "sm_90a"."""
    number = architecture.removeprefix("sm_").rstrip("af")
    return int(number[:-1]), int(number[-1]), architecture.removeprefix(f"sm_{number}")


def _assemble_ptx(ptx: bytes, architecture: str, output_format: OutputFormat) -> bytes:
    if output_format == "ptx":
        return ptx
    options = LinkerOptions(arch=architecture, lineinfo=b".file" in ptx or None)
    return bytes(Linker(ObjectCode.from_ptx(ptx), options=options).link("cubin").code)
