import argparse
import csv
import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from tensorcore.profiling import Monitor, add_nvml_argument, energy_per_call, monitor_from, read_log


def test_a_phase_synchronizes_and_measures_the_energy_of_its_kernel(nvml, tmp_path):
    with Monitor(tmp_path / "run.csv") as monitor:
        with monitor.phase("long"):
            nvml.gpu.launch_kernel(1.5)
        with monitor.phase("short"):
            nvml.gpu.launch_kernel(0.002)
    long, short = monitor.phases
    assert long.seconds >= 1.5
    assert long.joules == pytest.approx(600, rel=0.15)
    assert long.integrated_joules == pytest.approx(600, rel=0.25)
    assert (short.joules, short.watts, short.note) == (None, None, "too short for the energy counter")
    assert read_log(tmp_path / "run.csv") == monitor.log
    assert monitor.log.samples[0][3:] == (100, 0, 41, 90, 30, 3072, 1980, 2619, "power_cap thermal")


def test_a_2_ms_kernel_is_repeated_until_the_counter_resolves_it(nvml):
    energy = energy_per_call(lambda: nvml.gpu.launch_kernel(0.002), operations=8e9, seconds=1)
    assert energy.joules_above_idle == pytest.approx(0.002 * 300, rel=0.25)
    assert energy.idle_watts == pytest.approx(100, rel=0.25)
    assert energy.operations_per_joule == 8e9 / energy.joules
    assert energy.calls > 100


@pytest.mark.parametrize(("visible_uuids", "gpu", "watts"), [(["second"], None, 100), (["second", "first"], 1, 50)])
def test_the_gpu_that_cuda_uses_is_the_one_measured(nvml, visible_uuids, gpu, watts):
    nvml.visible_uuids = visible_uuids
    with Monitor(gpu=gpu) as monitor:
        pass
    assert monitor.log.samples[0].power_w == watts


def test_a_mig_slice_reports_its_parent_gpu_with_a_warning(nvml):
    nvml.gpus["MIG-slice"] = SimpleNamespace(parent=nvml.gpu)
    nvml.visible_uuids = ["slice"]
    nvml.inject_error("DeviceGetUtilizationRates")
    with pytest.warns(UserWarning), Monitor() as monitor:
        pass
    assert "whole GPU" in monitor.notes[0]
    assert "gpu_percent, memory_percent" in monitor.notes[1]
    assert (monitor.log.samples[0].power_w, monitor.log.samples[0].gpu_percent) == (100, None)


def test_an_old_gpu_has_its_averaged_power_integrated(nvml):
    nvml.inject_error("DeviceGetTotalEnergyConsumption")
    nvml.patch_function(
        "DeviceGetFieldValues", lambda *_: [SimpleNamespace(nvmlReturn=pynvml.NVML_ERROR_NOT_SUPPORTED)]
    )
    with pytest.warns(UserWarning), Monitor() as monitor, monitor.phase("work"):
        time.sleep(1.01)
    assert "average" in monitor.notes[0]
    assert "energy_j" in monitor.notes[1]
    assert monitor.phases[0].watts == pytest.approx(77)
    assert monitor.phases[0].note == "no energy counter: integrated from power"


def test_without_nvml_times_are_still_logged(nvml):
    nvml.inject_error("Init", error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    with pytest.warns(UserWarning, match="Library Not Found"), Monitor() as monitor, monitor.phase("work"):
        nvml.gpu.launch_kernel(0.02)
    assert monitor.phases[0].seconds >= 0.02
    assert monitor.phases[0].note == "no power or energy readings"
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="cannot measure energy: NVML"):
        energy_per_call(lambda: None)


def test_a_sensor_that_fails_during_a_run_is_logged_as_none(nvml):
    with Monitor() as monitor:
        nvml.inject_error("DeviceGetTemperatureV", error=pynvml.NVML_ERROR_UNKNOWN)
    assert (monitor.log.samples[-1].temperature_c, monitor.log.samples[-1].power_w) == (None, 100)


def test_an_old_driver_still_reports_temperature(nvml):
    nvml.inject_error("DeviceGetTemperatureV", error=pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    with Monitor() as monitor:
        pass
    assert monitor.log.samples[0].temperature_c == 40


@pytest.fixture
def existing_log(tmp_path):
    (tmp_path / "run.csv").write_text("existing")
    return tmp_path / "run.csv"


@pytest.mark.parametrize("error", [ValueError("no weights"), SystemExit(2)])
def test_a_run_that_fails_to_start_keeps_the_existing_log(nvml, existing_log, error):
    with pytest.raises(type(error)), Monitor(existing_log) as monitor, monitor.phase("load"):
        raise error
    assert [path.read_text() for path in existing_log.parent.iterdir()] == ["existing"]


def test_a_monitor_that_fails_to_start_keeps_the_existing_log(nvml, existing_log, monkeypatch):
    monkeypatch.setattr("tensorcore.profiling.monitor.Sensors.read_all", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), Monitor(existing_log):
        pass
    assert [path.read_text() for path in existing_log.parent.iterdir()] == ["existing"]


@pytest.mark.parametrize("cause", ["completed phase", "elapsed time", "interrupt"])
def test_a_run_that_fails_after_starting_keeps_both_logs(nvml, existing_log, monkeypatch, cause):
    if cause == "elapsed time":
        monkeypatch.setattr("tensorcore.profiling.monitor.STARTUP_SECONDS", 0)
    error = KeyboardInterrupt if cause == "interrupt" else ValueError
    with pytest.raises(error), Monitor(existing_log) as monitor:
        if cause == "completed phase":
            with monitor.phase("load"):
                pass
        raise error
    assert read_log(existing_log) == monitor.log
    assert [path.read_text() for path in existing_log.parent.glob("run.csv.*.bak")] == ["existing"]


def test_a_successful_run_replaces_the_existing_log(nvml, existing_log):
    with Monitor(existing_log) as monitor:
        pass
    assert list(map(read_log, existing_log.parent.iterdir())) == [monitor.log]


def test_ctrl_c_closes_the_phase_without_synchronizing(nvml, tmp_path):
    with pytest.raises(KeyboardInterrupt), Monitor(tmp_path / "run.csv") as monitor, monitor.phase("hung"):
        nvml.gpu.launch_kernel(30)
        raise KeyboardInterrupt
    assert time.perf_counter() < nvml.gpu.busy_until
    assert [sample.event for sample in read_log(tmp_path / "run.csv").samples if sample.event] == ["begin", "end"]


def test_samples_survive_a_crash(tmp_path):
    script = """if True:
        import os, sys, time
        from tensorcore.profiling import Monitor
        with Monitor(sys.argv[1], interval=0.01) as monitor, monitor.phase("crashing"):
            while len(monitor.log.samples) < 6:
                time.sleep(0.01)
            os._exit(9)"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "run.csv"], timeout=120).returncode == 9
    log = read_log(tmp_path / "run.csv")
    assert len(log.samples) >= 5
    assert [phase.name for phase in log.phases] == ["crashing"]


def test_phase_names_nest_repeat_and_are_escaped_for_spreadsheets(nvml, tmp_path):
    with Monitor(tmp_path / "run.csv") as monitor, monitor.phase("=1+1"):
        for name in ['é,"\n', "same", "same"]:
            with monitor.phase(name):
                pass
    names = [phase.name for phase in read_log(tmp_path / "run.csv").phases]
    assert names == ["=1+1", '=1+1/é,"\n', "=1+1/same", "=1+1/same"]
    with open(tmp_path / "run.csv", encoding="utf-8", newline="") as file:
        assert {row["phase"][:2] for row in csv.DictReader(file)} == {"", "'="}


def test_invalid_calls_raise():
    with pytest.raises(RuntimeError, match="running monitor"), Monitor().phase("early"):
        pass
    with pytest.raises(ValueError, match="interval"):
        Monitor(interval=0)
    with pytest.raises(ValueError, match="at least"):
        energy_per_call(print, seconds=0.1)


@pytest.mark.parametrize("is_logging", [True, False])
def test_the_nvml_option_enables_logging(nvml, tmp_path, capsys, is_logging):
    parser = argparse.ArgumentParser()
    add_nvml_argument(parser)
    args = parser.parse_args(["--nvml", str(tmp_path / "run.csv")] if is_logging else [])
    with monitor_from(args) as monitor, monitor.phase("[gemm]"):
        pass
    assert (tmp_path / "run.csv").exists() == ("[gemm]" in capsys.readouterr().out) == is_logging
