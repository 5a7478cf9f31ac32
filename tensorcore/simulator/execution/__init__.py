"""A PTX interpreter for the CPU, which executes one warp at a time.

`parser` parses the text, and `program` decodes it into a table of micro-ops, each of which holds the address of a
compiled handler and its arguments. `scheduler` executes that table. Each module in `instructions` has the decoders
and handlers of one instruction family.
"""

from tensorcore.simulator.execution.counters import Counters
from tensorcore.simulator.execution.launch import run
from tensorcore.simulator.execution.program import Program
from tensorcore.simulator.execution.tensor_maps import encode_im2col, encode_tiled

__all__ = ["Counters", "Program", "encode_im2col", "encode_tiled", "run"]
