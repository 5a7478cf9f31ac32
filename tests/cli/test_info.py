from importlib import metadata
from types import SimpleNamespace

import pytest

from tensorcore.cli import bnn, info, main
from tensorcore.jit import toolchain


def test_missing_components_have_installation_hints(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORCORE_CACHE", str(tmp_path))
    monkeypatch.setattr("tensorcore.runtime.device.get_unavailable_reason", lambda: "no driver; install one")
    monkeypatch.setitem(info._COMPONENTS, "CuPy", (["not-a-distribution"], "install it"))
    assert main(["info"]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {"GPU none usable: no driver; install one", "CuPy install it"} <= lines
    assert f"kernel cache {tmp_path} (0 files, 0 MB; safe to delete)" in lines


def test_version_flag_prints_the_version(capsys, monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [SimpleNamespace(version={"tensorcore": "1.2"}[name])])
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "tensorcore 1.2\n"


def test_toolchain_error_prints_one_line(capsys, monkeypatch):
    def raise_toolchain_error(_):
        raise toolchain.ToolchainError(message)

    message = "nvJitLink is older than NVVM: upgrade it"
    monkeypatch.setattr(toolchain, "get_toolchain_problem", lambda: message)
    assert main(["info"]) == 0
    assert f"toolchain      {message}\n" in capsys.readouterr().out
    monkeypatch.setattr(bnn, "run_command", raise_toolchain_error)
    assert main(["bnn"]) == 1
    assert capsys.readouterr().err == f"error: {message}\n"
