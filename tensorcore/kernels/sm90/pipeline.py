"""The space that the sm90 GEMM reserves for its pipeline's barriers, since its stage count is a run-time value."""

from tensorcore.tile.barriers import STAGE_BARRIER_BYTES

MAX_STAGE_COUNT = 16
BARRIER_BYTES = STAGE_BARRIER_BYTES * MAX_STAGE_COUNT
