"""`pytest --simulate-gpu` runs a suite's Numba CUDA code on the simulator. Without the flag this imports nothing."""

import argparse

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tensorcore")
    group.addoption("--simulate-gpu", action="store_true", help="run CUDA kernels on tensorcore's simulator")
    group.addoption("--simulated-gpu", default="h100", metavar="NAME", help="the GPU for --simulate-gpu (default h100)")
    group.addoption(
        "--no-race-check", action="store_const", const=False, dest="check_races", help="simulate without the race check"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start before any conftest.py is imported, since defining a kernel with a signature needs a device."""
    _start_simulation(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """The hook above is not called if a conftest.py loads this plugin. Starting twice is harmless."""
    _start_simulation(config, config.option)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    """Simulate in the tests' child processes. The workers of xdist get the flag instead."""
    config = session.config
    if config.option.simulate_gpu and not config.pluginmanager.has_plugin("dsession"):
        from tensorcore.runtime.simulation import make_child_environment

        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name, value in make_child_environment(config.option.simulated_gpu, config.option.check_races).items():
            patch.setenv(name, value)


def _start_simulation(config: pytest.Config, options: argparse.Namespace) -> None:
    if not options.simulate_gpu:
        return
    from tensorcore.jit.simulation_state import current_simulation
    from tensorcore.runtime.simulation import simulate_process

    try:
        simulate_process(options.simulated_gpu, check_races=options.check_races)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup(lambda: current_simulation.set_process_default(None))
