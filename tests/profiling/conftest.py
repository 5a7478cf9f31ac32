"""A mock NVML with two GPUs, whose sensors update at 10 Hz as real ones do."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest

from tensorcore.profiling import energy, monitor, timing


class MockGpu:
    def __init__(self, idle_watts):
        self.power_changes = [(time.perf_counter() - 100, idle_watts)]  # (time, watts)
        self.idle_watts = idle_watts
        self.busy_until = 0.0

    def launch_kernel(self, seconds, watts=400):
        """Enqueue a kernel and return immediately."""
        start = max(time.perf_counter(), self.busy_until)
        self.busy_until = start + seconds
        self.power_changes += [(start, watts), (self.busy_until, self.idle_watts)]

    def synchronize(self):
        time.sleep(max(0, self.busy_until - time.perf_counter()))

    def read_sensors(self):
        """Return the watts and joules at the last sensor update."""
        update_time = time.perf_counter() // 0.1 * 0.1
        changes = [change for change in self.power_changes if change[0] <= update_time]
        stop_times = [start for start, _ in changes[1:]] + [update_time]
        joules = sum(watts * (stop - start) for (start, watts), stop in zip(changes, stop_times, strict=True))
        return SimpleNamespace(watts=changes[-1][1], joules=joules)


class MockNvml:
    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.gpus = {"GPU-first": MockGpu(idle_watts=50), "GPU-second": MockGpu(idle_watts=100)}
        self.visible_uuids = ["second"]  # as under CUDA_VISIBLE_DEVICES=1
        self.gpu = self.gpus["GPU-second"]
        for name, function in {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "DeviceGetHandleByUUID": self.get_handle,
            "DeviceGetDeviceHandleFromMigDeviceHandle": lambda mig_handle: mig_handle.parent,
            "DeviceGetTotalEnergyConsumption": lambda gpu: int(gpu.read_sensors().joules * 1000),
            "DeviceGetFieldValues": lambda gpu, _: [
                SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=gpu.read_sensors().watts * 1000))
            ],
            "DeviceGetPowerUsage": lambda gpu: 77_000,
            "DeviceGetTemperatureV": lambda gpu, _: 41,
            "DeviceGetTemperature": lambda gpu, _: 40,
            "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=90, memory=30),
            "DeviceGetMemoryInfo": self.get_memory_info,
            "DeviceGetClockInfo": lambda gpu, clock: 1980 if clock == pynvml.NVML_CLOCK_SM else 2619,
            "DeviceGetCurrentClocksEventReasons": lambda gpu: 0x24,
        }.items():
            self.patch_function(name, function)
        for module in (energy, monitor, timing):
            monkeypatch.setattr(module, "ProfiledDevice", self.make_device)
        monkeypatch.setattr(timing, "StreamContext", MockStreamContext)

    def make_device(self, index=None):
        return SimpleNamespace(uuid=self.visible_uuids[index or 0], synchronize=self.gpu.synchronize)

    def get_memory_info(self, gpu, version=None):
        """Version 1 counts the driver's reserved memory as used."""
        return SimpleNamespace(used=(3072 if version == pynvml.nvmlMemory_v2 else 3600) << 20)

    def get_handle(self, uuid):
        if uuid not in self.gpus:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return self.gpus[uuid]

    def patch_function(self, name, function):
        self.monkeypatch.setattr(pynvml, f"nvml{name}", function)

    def inject_error(self, name, error=pynvml.NVML_ERROR_NOT_SUPPORTED):
        def raise_error(*_):
            raise pynvml.NVMLError(error)

        self.patch_function(name, raise_error)


class MockStreamContext:
    """Replays a "graph" by calling the captured function again."""

    make_current = nullcontext

    def warm_up(self, call):
        return call(), 0

    def capture_graph(self, call):
        return call, call()


@pytest.fixture
def nvml(monkeypatch):
    return MockNvml(monkeypatch)
