"""One GPU's sensors, read through NVML."""

from collections.abc import Callable
from typing import Any

import pynvml

type DeviceHandle = pynvml.c_nvmlDevice_t
type Reading = Any  # a number, or text for `throttle_reasons`: the type of the corresponding field of `Sample`
type SensorReader = Callable[[DeviceHandle], Reading]

# The names of the bits in NVML's mask of clock event reasons, from bit 0.
THROTTLE_REASONS = (
    "idle",
    "application_clocks",
    "power_cap",
    "hardware_slowdown",
    "sync_boost",
    "thermal",
    "hardware_thermal",
    "power_brake",
    "display_clocks",
)


def _read_instant_watts(handle: DeviceHandle) -> float:
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    return field.value.uiVal / 1e3


def _read_average_watts(handle: DeviceHandle) -> float:
    return pynvml.nvmlDeviceGetPowerUsage(handle) / 1e3


def _read_temperature(handle: DeviceHandle) -> int:
    try:
        return pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU)
    except pynvml.NVMLError_FunctionNotFound:  # Early CUDA 12 drivers have only the call that CUDA 14 removes.
        return pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)


def _read_throttle_reasons(handle: DeviceHandle) -> str:
    mask = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    return " ".join(reason for bit, reason in enumerate(THROTTLE_REASONS) if (mask >> bit) & 1)


# Keyed by the field of `Sample` that each reader fills.
READERS: dict[str, SensorReader] = {
    "energy_j": lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3,
    "power_w": _read_instant_watts,
    "temperature_c": _read_temperature,
    "gpu_percent": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "memory_percent": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).memory,
    "memory_used_mib": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used >> 20,
    "sm_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
    "throttle_reasons": _read_throttle_reasons,
}


class Sensors:
    """The available sensors of the GPU with the CUDA UUID `uuid`. `notes` names the unavailable ones, with reasons.

    NVML has its own device order and ignores `CUDA_VISIBLE_DEVICES`, so only the UUID identifies a CUDA device.
    """

    def __init__(self, uuid: str) -> None:
        self.notes: list[str] = []
        self.readers: dict[str, SensorReader] = {}
        self._is_initialized = False
        try:
            pynvml.nvmlInit()
            self._is_initialized = True
            self._handle = self._get_handle(uuid)
        except pynvml.NVMLError as error:
            self.notes.append(f"NVML cannot read GPU {uuid} ({error}), so only times and phases are logged")
            return
        self.readers = {name: reader for name, reader in READERS.items() if self._try_read(reader) is not None}
        if "power_w" not in self.readers and self._try_read(_read_average_watts) is not None:
            self.readers["power_w"] = _read_average_watts
            self.notes.append("this GPU has no instantaneous power, so power_w is NVML's average over up to a second")
        if missing_names := [name for name in READERS if name not in self.readers]:
            self.notes.append(f"NVML does not report {', '.join(missing_names)} on this GPU")

    def read_all(self) -> dict[str, Reading]:
        """Return a reading of each sensor, or None where the read fails."""
        return {name: self._try_read(reader) for name, reader in self.readers.items()}

    def close(self) -> None:
        if self._is_initialized:
            self._is_initialized = False
            pynvml.nvmlShutdown()

    def _get_handle(self, uuid: str) -> DeviceHandle:
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:
            mig_handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        self.notes.append("a MIG slice has no sensors of its own: readings cover the whole GPU, with its other slices")
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig_handle)

    def _try_read(self, reader: SensorReader) -> Reading:
        try:
            return reader(self._handle)
        except pynvml.NVMLError:
            return None
