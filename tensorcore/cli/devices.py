"""The device on which a command runs its network: a GPU or the simulator."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import tensorcore as tc
from tensorcore.cli.console import print_diagnostic
from tensorcore.data.images import HostOrDeviceArray

_CALLS_PER_ROUND = 10
_TIMED_ROUND_COUNT = 5


@dataclass(frozen=True)
class Device:
    name: str
    is_simulated: bool

    def to_device(self, array: HostOrDeviceArray) -> HostOrDeviceArray:
        """Return `array` on this device, with the same order of axes in memory."""
        if self.is_simulated:
            return array
        import cupy

        axes = np.argsort(np.negative(array.strides))  # CuPy would otherwise transpose the array on the host.
        return cupy.asarray(array.transpose(*axes)).transpose(*np.argsort(axes))

    def to_host(self, array: HostOrDeviceArray) -> np.ndarray:
        """Return an array of this device as a NumPy array."""
        return array if self.is_simulated else array.get()

    def measure_seconds_per_call(
        self,
        model: Callable[[HostOrDeviceArray], object],
        images: HostOrDeviceArray,
        call_count: int = _CALLS_PER_ROUND,
    ) -> float:
        """Return the median seconds per call of `model(images)` on the GPU, over rounds of consecutive calls."""
        import cupy

        round_seconds = []
        for _ in range(1 + _TIMED_ROUND_COUNT):  # The first round is a warm-up.
            start_time = time.perf_counter()
            for _ in range(call_count):
                model(images)
            cupy.cuda.get_current_stream().synchronize()
            round_seconds.append(time.perf_counter() - start_time)
        return statistics.median(round_seconds[1:]) / call_count


@contextmanager
def use_device(device_name: str) -> Iterator[Device]:
    """Make current the device `device_name`, a value of `--device`."""
    from tensorcore.runtime.device import get_unavailable_reason, get_unsupported_reason, query_device_properties

    unavailable_reason = None if device_name == "simulator" else get_unavailable_reason()
    if unavailable_reason and device_name != "auto":
        raise RuntimeError(f"{unavailable_reason}, or pass --device simulator")
    if unavailable_reason:
        print_diagnostic(f"Running on the simulator, which is exact but slow: {unavailable_reason}.")
    if unavailable_reason or device_name == "simulator":
        with tc.simulate(gpu="h100"):
            yield Device(name="simulated H100", is_simulated=True)
        return

    import cupy

    device_index = int(device_name.partition(":")[2] or cupy.cuda.runtime.getDevice())
    device_count = cupy.cuda.runtime.getDeviceCount()
    if device_index >= device_count:
        raise ValueError(f"{device_name} does not exist: the visible GPUs are cuda:0 to cuda:{device_count - 1}")
    with cupy.cuda.Device(device_index):
        properties = query_device_properties(device_index)
        if unsupported_reason := get_unsupported_reason(properties):
            raise RuntimeError(unsupported_reason)
        yield Device(name=properties.name, is_simulated=False)
