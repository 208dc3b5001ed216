import pytest
import torch

from gridkit.native import binaries
from gridkit.selftest import installed
from tests.support.machines import driver


def run(gpu=None):
    return list(installed.check_device(gpu, torch.device("cpu"), False, lambda *step: None))


def test_the_gpu_half_runs_in_the_emulator(emulator):
    checks = run(driver(86).gpus[0])
    assert {(check.backend, check.failure) for check in checks} == {("emulated", None)}


def test_kernels_that_do_nothing_fail_every_check(emulator, monkeypatch):
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", "idle")
    assert all(check.failure for check in run())


def test_a_slightly_wrong_kernel_is_named(monkeypatch):
    cpu, right = binaries.cpu(), binaries.cpu().splat_backward

    def misaligned(context, points, values, aligned, *rest):
        right(context, points, values, not aligned, *rest)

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
