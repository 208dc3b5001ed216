import functools
import importlib
import os

import hypothesis
import pytest
import torch

from gridkit.base import poisoning
from gridkit.build import loader
from gridkit.native import binaries, launch
from tests.emulator import building
from tests.support.fake_driver import FakeDriver
from tests.support.helpers import SIMULATED, MissingTool

hypothesis.settings.register_profile(
    "gridkit",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("gridkit")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add real installs and very large inputs")
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")
    parser.addoption("--require-tools", action="store_true", help="fail tests that lack nvcc")


def pytest_configure(config):
    os.environ.pop("TORCH_CUDA_ARCH_LIST", None)  # It was for the install. Tests choose their own.
    # The workers inherit this. An OpenMP thread that spins takes the core from the one it awaits.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_terminal_summary(terminalreporter):
    if SIMULATED:
        terminalreporter.write_line("The GPUs of this run were SIMULATED, not hardware.")


@pytest.hookimpl(tryfirst=True)  # Before -m selects by the markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("hardware_on_cuda") and item.get_closest_marker("gpu"):
            item.add_marker("hardware")
        if item.get_closest_marker("hardware") or "simulated" in item.fixturenames:
            item.add_marker("gpu")
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("no GPU")
    if SIMULATED and item.get_closest_marker("hardware"):
        pytest.skip("needs a real GPU")


def _may_skip(item, reason):
    if isinstance(reason, MissingTool):
        return not (SIMULATED or item.config.getoption("--require-tools"))
    on_simulated_gpu = SIMULATED and item.get_closest_marker("gpu")
    return not on_simulated_gpu or item.get_closest_marker("hardware")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A run that is meant to prove something must not pass by skipping it."""
    report = yield
    if (
        report.skipped
        and not hasattr(report, "wasxfail")
        and not _may_skip(item, call.excinfo.value)
    ):
        report.outcome = "failed"
        report.longrepr = f"This run allows no such skip: {call.excinfo.value}"
    return report


@pytest.fixture
def simulated():
    """The simulated GPU's counts of waits and launches, and its record of the streams."""
    if not SIMULATED:
        pytest.skip("reads the books of the simulated GPU")
    return importlib.import_module("simulated_gpu.books")


@functools.cache
def _emulator():
    return loader.load_file(building.build("plain")[0])


@pytest.fixture
def emulator(monkeypatch):
    """Sends CPU tensors to the CUDA kernels, through the same Python code as on a GPU."""
    monkeypatch.setattr(binaries, "cpu", _emulator)
    assert launch.runs_cuda_code(torch.device("cpu"))
    return _emulator()


def _select(request, monkeypatch):
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    elif request.param in ("portable", "avx2", "avx512"):
        if request.param not in loader.instruction_sets():
            pytest.skip(f"this processor lacks {request.param}")
        monkeypatch.setattr(binaries, "cpu", lambda: loader.load(request.param))
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["portable", "avx2", "avx512", "emulated", CUDA])
def backend(request, monkeypatch):
    """The device for each binary in turn, with outputs that start poisoned."""
    with poisoning.poisoned():
        yield _select(request, monkeypatch)


@pytest.fixture(params=["cpu", "emulated", CUDA])
def device(request, monkeypatch):
    """As `backend`, with only the fastest of the CPU binaries."""
    with poisoning.poisoned():
        yield _select(request, monkeypatch)


@pytest.fixture(params=["cpu", CUDA])
def real_device(request, monkeypatch):
    return _select(request, monkeypatch)


@pytest.fixture(params=["float32", "float64", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def _same_start():
    torch.default_generator.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    return FakeDriver(tmp_path_factory.mktemp("driver"))
