"""The install-time self-test, in its child process, with the emulator standing in for a GPU."""

import shlex
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from gridkit.base.findings import FindingError
from gridkit.build.check import calls, kernels
from gridkit.build.check.checks import Check
from gridkit.build.check.report import SelfTestReport
from gridkit.build.check.verify import verify
from gridkit.native import binaries
from tests.emulator import building
from tests.support.helpers import ROOT
from tests.support.installation import stage
from tests.support.machines import driver, machine


@pytest.fixture
def package(tmp_path):
    return stage(tmp_path, building.build("plain")[0], cubins=[80], ptx=[80])


def failure(package, facts):
    with pytest.raises(FindingError) as error:
        verify(package, facts)
    return error.value


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("wrong", "wrong_result", "output 0 at [0, 2] is"),
        ("idle", "wrong_result", "expected 166"),
        ("98", "arch_missing", "CUDA error 98 (invalid device function)"),
        ("209", "arch_missing", "CUDA error 209 (no kernel image"),
        ("222", "ptx_too_new", "CUDA error 222"),
        ("700", "launch_failed", "CUDA error 700 (an illegal memory access"),
        ("crash", "launch_failed", "crashed (Segmentation fault)"),
    ],
)
def test_a_planted_fault_fails_with_the_gpu_the_cause_and_a_fix(
    package, monkeypatch, fault, code, words
):
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", fault)
    (finding,) = failure(package, machine([86])).findings
    assert finding.code == code
    assert "GPU 0 (Card86, 8.6)" in finding.subject
    assert words in finding.message
    assert finding.fix


@pytest.mark.parametrize("capability", [89, 90])
def test_a_convolution_that_fails_on_9_0_names_the_way_around_wgmma(
    tmp_path, monkeypatch, capability
):
    package = stage(tmp_path, building.build("plain")[0], cubins=[capability], ptx=[])
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "from gridkit.build.check import kernels\nkernels.FLOATS = ['float16']\n"
        "check = kernels.check_binary\nkernels.check_binary = lambda binary, *rest: ("
        "setattr(binary, 'KERNELS', ['conv_forward']), check(binary, *rest))[1]"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{tmp_path}:{ROOT}")
    for fault in ("wrong", "700", "crash"):
        monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", fault)
        (finding,) = failure(package, machine([capability])).findings
        assert ("GRIDKIT_WGMMA=0 " in finding.fix) == (capability == 90)


def test_a_crash_on_the_cpu_is_not_blamed_on_the_gpu(package, monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os\nfrom gridkit.build.check import kernels\n"
        "check = kernels.check_binary\n"
        "kernels.check_binary = lambda *a: check(*a[:3], lambda step: (a[3](step), os.abort()))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    (finding,) = failure(package, machine([86])).findings
    assert "on CPU" in finding.subject and "crashed" in finding.message
    assert "CXX" in finding.fix and "nvidia-smi" not in finding.fix


def test_a_hang_is_stopped(package, monkeypatch):
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", "hang")
    error = failure(package, machine([86], env={"GRIDKIT_SELFTEST_TIMEOUT": "4"}))
    assert "did not answer within 4 s" in str(error)


def test_every_cause_is_given_before_any_launch(package, monkeypatch):
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", "crash")
    error = failure(package, machine([75, 90], cuda="12.4"))
    assert [finding.code for finding in error.findings] == ["arch_missing", "driver", "ptx_too_new"]
    # A failed install leaves no gridkit command.
    command = f"TORCH_CUDA_ARCH_LIST='7.5;9.0' {shlex.quote(sys.executable)} -m pip install"
    assert all(command in finding.fix for finding in error.findings)


def test_an_emulated_run_is_never_a_gpu_run(package):
    verdict = asdict(verify(package, machine([86])))
    assert verdict["cuda"] == "no-gpu"
    assert "no kernel ran on a real GPU" in verdict["message"]


def test_a_real_run_is_verified():
    build = SimpleNamespace(plan=SimpleNamespace(toolkit=object()))
    report = SelfTestReport(
        driver(86), build, gpu_checks=[Check("k", "float32", "GPU 0", "cuda", 0, 1)]
    )
    assert report.cuda == "verified"
    assert "agrees with the CPU on GPU 0 (Card86, 8.6)" in report.message


def test_without_a_gpu_the_cpu_is_checked_and_cuda_is_untested(package):
    assert asdict(verify(package, machine())) == {
        "cuda": "no-gpu",
        "message": "The CPU kernels pass. CUDA is untested, because no GPU was found.",
    }


def test_no_kernel_passes_by_doing_nothing(emulator, monkeypatch):
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", "idle")
    assert all(check.failure for check in kernels.check_binary(emulator, 0, "idle"))


def test_a_kernel_without_a_case_fails(monkeypatch):
    monkeypatch.delitem(kernels.CASES, "splat_forward")
    with pytest.raises(FindingError, match="no self-test case for splat_forward"):
        kernels.check_binary(binaries.cpu(), 0, "CPU")


@pytest.mark.parametrize("kernel", kernels.CASES)
def test_each_case_starts_with_known_values(kernel):
    first = next(kernels.CASES[kernel](calls.Bench("float32", None, None)))
    outputs = [arg for arg in first.values() if isinstance(arg, calls.Out)]
    assert outputs
    assert all(out.known is not None for out in outputs)
