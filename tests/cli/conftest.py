import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tensorcore.cli import images, main, resnet
from tensorcore.cli.devices import Device


@pytest.fixture
def run_cli(tmp_path, capsys):
    """Run `tensorcore ...` with --json, and return its exit status, output streams and report."""

    def run_main(*arguments):
        output = tmp_path / "report.json"
        status = main([*map(str, arguments), "--json", str(output)])
        out, err = capsys.readouterr()
        return SimpleNamespace(
            status=status, out=out, err=err, json=json.loads(output.read_text()) if not status else None
        )

    return run_main


@pytest.fixture
def stub_model(monkeypatch):
    """Replace a command's network with a NumPy function."""

    def install_stub(module, name, network):
        monkeypatch.setattr(module, "tc", SimpleNamespace(models=SimpleNamespace(**{name: lambda **_: network})))
        monkeypatch.setattr(
            images if module is resnet else module,
            "use_device",
            lambda _: nullcontext(Device(name="stub", is_simulated=True)),
        )

    return install_stub
