"""Plans global average pooling."""

from tensorcore.kernels.global_pool import CHANNELS_PER_BLOCK, THREAD_COUNT, make_global_pool_kernel
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor


def plan_global_pool(plan: Plan, x: Tensor, out: Tensor, scale: float) -> None:
    """Write the fp16 (N, C) means of contiguous (N, H, W, C) images in fp16 or uint8, multiplied by `scale`."""
    batch_size, height, width, channel_count = x.shape
    pixel_count = height * width
    use_pdl = plan.target.supports_pdl
    kernel = make_global_pool_kernel(x.dtype.itemsize, use_pdl)
    grid = (batch_size, channel_count // CHANNELS_PER_BLOCK)
    arguments = (x.address, out.address, pixel_count, channel_count, scale / pixel_count)
    plan.launch(kernel, grid, THREAD_COUNT, *arguments, use_pdl=use_pdl)
