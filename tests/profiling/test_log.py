import pytest
from matplotlib.figure import Figure

from tensorcore.profiling import read_log
from tensorcore.profiling.log import HEADER

VALID_LOG = f"""{",".join(HEADER)}
0,,,100,0,,,,,,,,1
1,$gemm^$,begin,100,100,,,,,,,,1
2,$gemm^$,,300,310,,,,,,,,1
3,$gemm^$,end,300,610,,,,,,,,1
"""


def write_and_read_log(tmp_path, text, encoding="utf-8"):
    (tmp_path / "run.csv").write_bytes(text.encode(encoding))
    return read_log(tmp_path / "run.csv")


@pytest.mark.parametrize(
    "text",
    [
        VALID_LOG,
        "\ufeff" + VALID_LOG.replace("\n", "\r\n"),
        VALID_LOG.rstrip(),
        VALID_LOG + "\n\n",
        VALID_LOG + "3.1,,,29",
    ],
)
def test_a_resaved_or_truncated_log_gives_the_same_phase(tmp_path, text):
    (phase,) = write_and_read_log(tmp_path, text).phases
    assert (phase.start, phase.seconds, phase.joules, phase.integrated_joules, phase.watts) == (1, 2, 510, 500, 255)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("", "utf-8", "not a monitor's log"),
        (VALID_LOG.replace(",", ";"), "utf-8", "first line should be time_s,phase"),
        (VALID_LOG, "utf-16", "in UTF-8"),
        (VALID_LOG.replace(",1\n", ",2\n"), "utf-8", "format version 2"),
        (VALID_LOG.replace("310", "lots"), "utf-8", "row 4.*lots"),
        (VALID_LOG.replace("310,", ""), "utf-8", "row 4: 12 fields"),
    ],
)
def test_an_invalid_log_raises_with_its_cause(tmp_path, text, encoding, message):
    with pytest.raises(ValueError, match=message):
        write_and_read_log(tmp_path, text, encoding)


def test_the_plot_shades_each_phase(tmp_path):
    axes = write_and_read_log(tmp_path, VALID_LOG).plot(tmp_path / "run.png", axes=Figure().subplots())
    assert axes.lines[0].get_ydata().tolist() == [100, 100, 300, 300]
    assert [(patch.get_x(), patch.get_width()) for patch in axes.patches] == [(1, 2)]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("column", ["phase", "watts"])
def test_plot_rejects_a_column_that_is_not_a_numeric_sensor(tmp_path, column):
    with pytest.raises(ValueError, match=f"column must be one of power_w, .* not '{column}'"):
        write_and_read_log(tmp_path, VALID_LOG).plot(column=column)
