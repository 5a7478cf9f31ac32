from dataclasses import replace

import pytest
from cuda.bindings.driver import CUresult

from tensorcore.runtime import device
from tensorcore.target import GPUS, make_target

SUCCESS = CUresult.CUDA_SUCCESS


class MockDriver:
    CUDA_VERSION = 13000

    def __init__(self, status=SUCCESS, version=13000):
        self.status = status
        self.version = version

    def cuInit(self, flags):
        if self.status is None:
            raise RuntimeError("libcuda.so.1 not found")
        return (self.status,)

    def cuDriverGetVersion(self):
        return SUCCESS, self.version

    def cuDeviceGetCount(self):
        return SUCCESS, 1


@pytest.mark.parametrize(
    ("driver", "capability", "message"),
    [
        (MockDriver(None), (9, 0), "no NVIDIA driver was found; install one"),
        (MockDriver(CUresult.CUDA_ERROR_NO_DEVICE), (9, 0), "CUDA_ERROR_NO_DEVICE); check nvidia-smi"),
        (
            MockDriver(version=12040),
            (9, 0),
            "supports CUDA 12, and these packages need CUDA 13; update it, or install the cu12",
        ),
        (MockDriver(), (6, 1), "compute capability 6.1; use a GPU with 7.5 (Turing) or later"),
    ],
)
def test_each_unavailable_reason_is_one_line_with_its_fix(monkeypatch, driver, capability, message):
    monkeypatch.setattr(device, "driver", driver)
    monkeypatch.setattr(device, "query_device_properties", lambda index: replace(GPUS["t4"], capability=capability))
    reason = device.get_unavailable_reason.__wrapped__()
    assert message in reason and "\n" not in reason


@pytest.mark.parametrize(
    ("capability", "kernel_family", "architecture"),
    [
        ((7, 5), "sm_75", "sm_75"),
        ((8, 9), "sm_80", "sm_89"),
        ((9, 0), "sm_90a", "sm_90a"),
        ((12, 0), "sm_80", "sm_120"),
    ],
)
def test_the_kernel_family_follows_the_capability(capability, kernel_family, architecture):
    target = make_target(replace(GPUS["ada"], capability=capability))
    assert (target.kernel_arch, target.architecture) == (kernel_family, architecture)


def test_a_forced_kernel_family_has_the_limits_of_its_own_gpus():
    assert make_target(GPUS["h100"], "sm_75").max_shared_bytes == 64 * 1024
    with pytest.raises(ValueError, match="t4 can run only sm_75"):
        make_target(GPUS["t4"], "sm_80")
