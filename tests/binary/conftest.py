from dataclasses import replace

import pytest

import tensorcore as tc
from tensorcore.target import GPUS


@pytest.fixture
def two_sm_device(monkeypatch):
    """Simulate an H100 with two SMs, so that a small problem gives each CTA many tiles."""
    monkeypatch.setitem(GPUS, "small", replace(GPUS["h100"], multiprocessor_count=2))
    with tc.simulate("small", check_races=True):
        yield
