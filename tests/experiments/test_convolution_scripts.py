import gzip
import struct

import numpy as np
import pytest

from experiments import conv_gemm, lenet_fashion
from tensorcore.profiling import read_log

SMALL_ARGUMENTS = ["--channels", "4", "--size", "9", "--filters", "20", "--padding", "1", "--algorithm", "tiled"]


def test_conv_gemm_checks_its_result(capsys):
    conv_gemm.main(SMALL_ARGUMENTS)
    stdout = capsys.readouterr().out
    assert "1,620 outputs" in stdout and "are exact" in stdout


def test_conv_gemm_detects_a_wrong_last_output(monkeypatch):
    def run_faulty_gemm(experiment, run_gemm=conv_gemm.Experiment.run_gemm):
        run_gemm(experiment)
        experiment.out[-1, -1] += 1

    monkeypatch.setattr(conv_gemm.Experiment, "run_gemm", run_faulty_gemm)
    with pytest.raises(AssertionError):
        conv_gemm.main(SMALL_ARGUMENTS)


@pytest.mark.gpu
def test_conv_gemm_logs_five_phases_of_at_least_one_second(tmp_path):
    conv_gemm.main([*SMALL_ARGUMENTS, "--nvml", str(tmp_path / "log.csv")])
    phases = read_log(tmp_path / "log.csv").phases
    assert [phase.name for phase in phases] == ["allocate", "filter transform", "im2col", "GEMM", "done"]
    assert min(phase.seconds for phase in phases) >= 1


def test_conv_gemm_rejects_a_window_larger_than_the_image():
    with pytest.raises(SystemExit, match="does not fit"):
        conv_gemm.main(["--size", "2"])


def write_idx(path, array):
    path.write_bytes(gzip.compress(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()))


def test_lenet_learns_bars_and_agrees_with_pytorch(tmp_path, capsys):
    pytest.importorskip("torch")
    for split, count in ("train", 30), ("t10k", 10):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.random.default_rng(count).integers(0, 50, (count, 28, 28), np.uint8)
        images[np.arange(count), 4 + 2 * labels] = 255
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels)
    arguments = [str(tmp_path), "--weights", str(tmp_path / "lenet.safetensors")]
    lenet_fashion.main([*arguments, "--train", "--epochs", "20"])
    stdout = capsys.readouterr().out
    assert "Accuracy 100.00%" in stdout and "same class for 100.00%" in stdout

    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(b"not IDX")
    with pytest.raises(SystemExit, match="t10k-images"):
        lenet_fashion.main(arguments)
