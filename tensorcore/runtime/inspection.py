"""`tc.inspect`: the compiled code and resource usage of a kernel, with or without a GPU."""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorcore.jit import compiler, numba_compat
from tensorcore.jit.simulation_state import current_simulation
from tensorcore.runtime import arrays, device
from tensorcore.runtime.gpu import get_cuda_device
from tensorcore.runtime.launch import make_plan_arguments
from tensorcore.runtime.parameters import ParameterBlock
from tensorcore.runtime.plan import Launch, Plan
from tensorcore.runtime.specialization import specialize_arguments
from tensorcore.runtime.tensor import ALIGNMENT, ScalarArgument, Tensor
from tensorcore.target import GPUS, Target, get_forced_kernel_arch, make_target

_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)


@dataclass(frozen=True)
class Inspection:
    """A kernel's code and resources. Each is compiled when it is first read."""

    request: compiler.CompileRequest

    @functools.cached_property
    def ptx(self) -> str:
        """The PTX after link-time optimization, so with `declare_device` wrappers inlined."""
        return compiler.compile_kernel(replace(self.request, output_format="ptx")).code.decode()

    @functools.cached_property
    def sass(self) -> str:
        """The machine code, without its encodings."""
        return re.sub(r"\s*/\* 0x[0-9a-f]{16} \*/", "", self._run_cuobjdump("--dump-sass"))

    @property
    def instructions(self) -> Counter[str]:
        """How often each machine instruction appears in the code."""
        return Counter(_INSTRUCTION.findall(self.sass))

    @property
    def registers(self) -> int:
        """The registers of each thread."""
        return self._resources["REG"]

    @property
    def shared(self) -> int:
        """The bytes of static shared memory."""
        return self._resources["SHARED"]

    @property
    def stack(self) -> int:
        """The bytes of local memory for each thread: spilled registers, and arrays with run-time indices."""
        return self._resources["STACK"]

    @property
    def spills(self) -> int:
        """The number of instructions that store to or load from local memory."""
        return sum(count for name, count in self.instructions.items() if name.startswith(("STL", "LDL")))

    def __str__(self) -> str:
        mma_counts = [f"{count} {name}" for name, count in self.instructions.items() if re.match(r"[A-Z]+MMA\.", name)]
        return (
            f"{self.request.kernel.__name__} on {self.request.architecture}: {self.registers} registers, "
            f"{self.spills} spills ({self.stack} bytes of stack), {self.shared} bytes of static shared memory, "
            f"{self.instructions.total()} instructions ({', '.join(mma_counts) or 'none on tensor cores'})"
        )

    @functools.cached_property
    def _resources(self) -> dict[str, int]:
        usage = self._run_cuobjdump("--dump-resource-usage").partition(
            f"{compiler.compile_kernel(self.request).entry}:\n"
        )[2]
        return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage.partition("\n")[0])}

    def _run_cuobjdump(self, option: str) -> str:
        tool = _find_cuobjdump()
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiler.compile_kernel(self.request).code)
            file.flush()
            command = [tool, option, file.name]
            environment = {"NVDISASM_PATH": str(Path(tool).parent)}
            return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


def inspect(kernel: numba_compat.Kernel | Launch, *args: Any, gpu: str | None = None) -> Inspection:
    """Compile a `@cuda.jit` kernel for the arguments that `tc.launch` would get, or a launch of a plan.

    `gpu` is a name as in `tc.simulate`, or an architecture such as "sm_120". The default is the current GPU, or an
    H100 where there is none. Print the result for a summary, or read its `ptx`, `sass`, `registers` and `spills`.
    """
    architecture = gpu if gpu and gpu.startswith("sm_") else resolve_target(gpu).architecture
    if isinstance(kernel, Launch):
        return Inspection(kernel.make_compile_request(architecture, "cubin"))
    plan = Plan(make_target(GPUS["h100"]))
    arguments = make_plan_arguments(kernel, args, functools.partial(describe_array, plan))
    variant, arguments = specialize_arguments(kernel, _get_architecture_target(gpu), arguments)
    kernel = variant.kernel if variant else kernel
    signature = ParameterBlock(arguments).signature
    return Inspection(
        compiler.CompileRequest(kernel=kernel, signature=signature, architecture=architecture, output_format="cubin")
    )


def _get_architecture_target(gpu: str | None) -> Target:
    """Return `resolve_target(gpu)`, or for an architecture the modeled GPU with its kernel family."""
    if gpu and gpu.startswith("sm_"):
        gpu = {"sm_75": "t4", "sm_80": "a100", "sm_90a": "h100"}.get(gpu, "ada")
    return resolve_target(gpu)


def resolve_target(gpu: str | None) -> Target:
    """Return the target of the named GPU, or else of the simulated one, the current GPU, or an H100."""
    if gpu is not None:
        if gpu not in GPUS:
            raise ValueError(f"unknown GPU {gpu!r}: choose from {', '.join(GPUS)}")
        return make_target(GPUS[gpu])
    if simulation := current_simulation.get():
        return make_target(simulation.gpu, get_forced_kernel_arch())
    return make_target(
        GPUS["h100"] if device.get_unavailable_reason() else get_cuda_device(arrays.get_current_device_index()).gpu,
        get_forced_kernel_arch(),
    )


def describe_array(plan: Plan, array: Any) -> Any:
    """Return the `Tensor` for an array of any library, or the `Scalar` for a `ScalarArgument`. No data is read."""
    if isinstance(array, ScalarArgument):
        return plan.add_scalar(array.dtype)
    backend = arrays.get_backend(array)
    return Tensor(plan.buffer(backend.describe(array)[1] % ALIGNMENT), *backend.get_layout(array))


def _find_cuobjdump() -> str:
    wheel_tools = (str(tool) for directory in sys.path for tool in Path(directory).glob("nvidia/*/bin/cuobjdump"))
    if tool := next(wheel_tools, None) or shutil.which("cuobjdump"):
        return tool
    raise FileNotFoundError("reading machine code needs cuobjdump and nvdisasm: install the sass extra")
