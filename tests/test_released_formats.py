"""The files in `released_formats/` were written by release 0.1.0, in version 1 formats. Never regenerate them."""

import csv
import gzip
import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

import tensorcore as tc
from tensorcore.cli.report import open_report
from tensorcore.models import binary_weights, lenet

FIXTURE_DIRECTORY = Path(__file__).with_name("released_formats")


def make_pattern(shape):
    """Return the values in the weight fixtures: a period of 7, which compresses well and divides no dimension."""
    return np.resize(np.float32([3, -1, 2, -3, -2, 1, 4]) / 64, shape)


def write_report(json_path, csv_path):
    """Write the results that the report fixtures contain."""
    with open_report(Namespace(json=json_path, csv=csv_path), "class {}".format) as report:
        report.add_batch(["é.jpg", "=b.jpg", "c.jpg"], make_pattern((3, 6)) * 64, [0, 3, None])
        report.add_skipped_file("d.jpg", "the file is empty")
        timings = {"images_per_second": 2.0, "model_images_per_second": 4.0, "compile_seconds": 1.0}
        report.write_summary({"device": "simulated H100", "batch_size": 3}, timings, [("conv1", 0.5)])


def decompress_fixture(name, directory):
    (directory / name).write_bytes(gzip.decompress((FIXTURE_DIRECTORY / f"{name}.gz").read_bytes()))
    return directory / name


def test_lenet_weights(default_device, tmp_path):
    model = tc.models.LeNet(decompress_fixture("lenet_v1.safetensors", tmp_path))
    expected = tc.models.LeNet({name: make_pattern(shape) for name, shape in lenet.SHAPES.items()})
    images = np.random.default_rng(0).random((1, 1, 28, 28), np.float32)
    assert (model(images) == expected(images)).all()


def test_binary_vgg_weights(tmp_path):
    loaded = binary_weights.load_binary_vgg(decompress_fixture("binary_vgg_v1.safetensors", tmp_path))
    for name, shape in binary_weights.WEIGHT_SHAPES.items():
        np.testing.assert_array_equal(loaded.weights[name], np.sign(make_pattern(shape)))
    for name in binary_weights.HIDDEN_LAYERS:
        np.testing.assert_array_equal(loaded.thresholds[name], make_pattern(len(loaded.weights[name])))
    np.testing.assert_array_equal([loaded.scale, loaded.bias], make_pattern((2, 10)))


def test_power_log():
    log = tc.profiling.read_log(FIXTURE_DIRECTORY / "power_log_v1.csv")
    (phase,) = log.phases
    assert (phase.name, phase.seconds, phase.joules, phase.integrated_joules) == ("=gemm", 2, 610, 600)
    assert log.samples[1][3:12] == (400, 610, 41, 90, 30, 3072, 1980, 2619, "power_cap thermal")


def test_benchmark_results(tmp_path):
    script = FIXTURE_DIRECTORY.parents[1] / "experiments/benchmark.py"
    page = tmp_path / "page.md"
    subprocess.run(
        [sys.executable, script, "--report", FIXTURE_DIRECTORY / "benchmark_v1.json", "--page", page], check=True
    )
    assert "| example | 200.0 µs | cuBLAS 800.0 µs | 4.00× |" in page.read_text(encoding="utf-8")


def assert_contains(actual, expected):
    """Keys may be added, but every released key keeps its value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize("suffix, parse", [("json", json.load), ("csv", lambda file: list(csv.DictReader(file)))])
def test_reports_keep_their_keys_and_columns(tmp_path, suffix, parse):
    write_report(tmp_path / "report.json", tmp_path / "report.csv")
    with (
        open(tmp_path / f"report.{suffix}", encoding="utf-8-sig") as actual,
        open(FIXTURE_DIRECTORY / f"report_v1.{suffix}", encoding="utf-8-sig") as expected,
    ):
        assert_contains(parse(actual), parse(expected))
