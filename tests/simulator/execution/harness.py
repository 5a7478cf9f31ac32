"""Test kernels written in PTX, which need no compilation, and their launch on the simulator."""

import math
import struct
from dataclasses import dataclass, field

import numpy as np

from tensorcore.simulator import execution
from tensorcore.simulator.execution.memory_layout import allocate_aligned

# `input` and `output` are global addresses, `base` is dynamic shared memory, and `t` the thread's index in the grid.
_TEMPLATE = """.version 8.4
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
{prelude}
.visible .entry test(.param .align 64 .b8 map_[128], .param .u64 input_, .param .u64 output_)
{{
.reg .pred p<8>; .reg .b16 h<8>; .reg .b32 r<320>, t, base; .reg .b64 d<16>, input, output, map, at;
ld.param.u64 input, [input_]; ld.param.u64 output, [output_];
mov.b64 map, map_; cvta.param.u64 map, map; mov.u32 base, dynamic;
mov.u32 r0, %ctaid.x; mov.u32 r1, %ntid.x; mov.u32 t, %tid.x; mad.lo.u32 t, r0, r1, t;
{body}
ret;
}}
"""


@dataclass
class KernelCase:
    """A kernel and its launch. `tensor_map` is "tiled" or "im2col", the array that it describes, and its geometry."""

    body: str
    input: np.ndarray = field(default_factory=lambda: np.zeros(1024, np.uint32))
    output_word_count: int = 1024
    thread_count: int = 32
    block_count: int = 1
    cluster_size: int = 1
    shared_bytes: int = 4096
    prelude: str = ""
    tensor_map: tuple | None = None

    @property
    def ptx(self):
        return _TEMPLATE.format(prelude=self.prelude, body=self.body)

    def simulate(self, **options):
        """Run the kernel, and return its output, or its counters with `count=True`."""
        arrays = {"input": allocate_aligned(self.input.nbytes), "output": allocate_aligned(4 * self.output_word_count)}
        arrays["input"][:] = np.frombuffer(self.input.tobytes(), np.uint8)
        tensor_map = bytes(128)
        if self.tensor_map:
            mode, name, geometry = self.tensor_map
            tensor_map = getattr(execution, f"encode_{mode}")(arrays[name].ctypes.data, **geometry)
        counters = execution.run(
            execution.Program(self.ptx),
            (self.block_count, 1, 1),
            (self.thread_count, 1, 1),
            tensor_map + struct.pack("2Q", *(array.ctypes.data for array in arrays.values())),
            memory=[(array.ctypes.data, array.size) for array in arrays.values()],
            **{"gpu": "h100", "shared": self.shared_bytes, "cluster": (self.cluster_size, 1, 1)} | options,
        )
        return counters or arrays["output"].view(np.uint32)


def format_vector(first_register, register_count):
    return "{" + ", ".join(f"r{first_register + i}" for i in range(register_count)) + "}"


def make_load(first_register, register_count, offset=0):
    """Return PTX in which each thread loads `register_count` words of the input."""
    loads = (f"ld.global.b32 r{first_register + i}, [at+{offset + 4 * i}];" for i in range(register_count))
    return f"mad.wide.u32 at, t, {4 * register_count}, input; {' '.join(loads)}\n"


def make_store(first_register, register_count):
    stores = (f"st.global.b32 [at+{4 * i}], r{first_register + i};" for i in range(register_count))
    return f"mad.wide.u32 at, t, {4 * register_count}, output; {' '.join(stores)}\n"


def make_shared_copy(size_bytes, thread_count, is_load):
    """Return PTX that copies the input to shared memory, or shared memory to the output, between barriers."""
    global_pointer = "input" if is_load else "output"
    move = "ld.global.b32 r2, [at]; st.shared.b32 [r1], r2;" if is_load else "ld.shared.b32 r2, [r1]; st.b32 [at], r2;"
    return f"""bar.sync 0; {{ mul.lo.u32 r0, t, 4;
    NEXT: setp.ge.u32 p0, r0, {size_bytes}; @p0 bra DONE;
    add.u32 r1, base, r0; mad.wide.u32 at, r0, 1, {global_pointer}; {move} add.u32 r0, r0, {4 * thread_count}; bra NEXT;
    DONE: fence.proxy.async; bar.sync 0; }}\n"""


def make_random_words(*shape):
    """Return random uint32 values from the legacy generator, which is stable across NumPy versions."""
    return np.random.RandomState(0).randint(0, 2**32, math.prod(shape), np.uint32).reshape(shape)
