import re

import pytest

from experiments import fc_relu


def test_fc_relu_prints_the_error_and_the_time(capsys):
    fc_relu.main(["--batch_size", "9", "--in_dim", "40", "--out_dim", "24"])
    stdout = capsys.readouterr().out
    assert "9 × 40 → 24" in stdout
    assert 0 < float(re.search(r"NumPy: (\S+)", stdout)[1]) < 1e-5
    assert "Time: " in stdout


def test_an_unsupported_algorithm_exits_with_a_one_line_error():
    with pytest.raises(SystemExit, match=r'^error: .*"tf32".*$'):
        fc_relu.main(["--algorithm", "mma"])
