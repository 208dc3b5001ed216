import pytest
import torch

from gridkit.build import loader
from gridkit.native import binaries
from gridkit.selftest import through_torch
from tests.support.machines import driver


def run(gpu=None):
    return list(through_torch.check_device(gpu, torch.device("cpu"), False, lambda *step: None))


def test_the_gpu_half_runs_in_the_emulator(emulator):
    checks = run(driver(86).gpus[0])
    assert {(check.backend, check.failure) for check in checks} == {("emulated", None)}


def test_kernels_that_do_nothing_fail_every_check(emulator, monkeypatch):
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", "idle")
    assert all(check.failure for check in run())


def test_a_slightly_wrong_kernel_is_named(monkeypatch):
    cpu, right = binaries.cpu(), binaries.cpu().splat_backward

    def misaligned(context, given, workspace):
        right(context, given | {"align_corners": not given["align_corners"]}, workspace)

    monkeypatch.setattr(cpu, "splat_backward", misaligned)
    failed = [check for check in run() if check.failure]
    assert [check.name for check in failed] == ["splat"] * 4
    assert "gradient" in failed[0].failure.message


@pytest.mark.parametrize(("fault", "code"), [(209, "arch_missing"), (700, "launch_failed")])
def test_a_failed_launch_ends_that_gpus_checks(emulator, monkeypatch, fault, code):
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", str(fault))
    (check,) = run(driver(86).gpus[0])
    assert check.failure.code == code
    assert f"CUDA error {fault}" in check.failure.message


def test_a_torch_without_code_for_a_gpu_is_the_named_cause(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.0+cu130")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (finding,) = through_torch._torch_obstacles(driver(70, 86))
    assert (finding.code, finding.subject) == ("arch_missing", "torch 2.13.0+cu130")
    assert "Card70" in finding.message
    assert "torch==2.13.0+cu126" in finding.fix


def test_autograd_is_kept_away_from_a_driver_that_crashes(fake_driver, monkeypatch):
    crashed = through_torch.driver.detect(fake_driver.env(86, fault="crash"))
    monkeypatch.setattr(through_torch.driver, "detect", lambda: crashed)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.autograd, "grad", None)
    report = through_torch.run(False, False, print)
    assert report.message.startswith("The CPU kernels pass")
    assert report.cuda == ("failed" if loader.has_cuda() else "not-built")
