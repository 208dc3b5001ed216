from collections import Counter

import pytest

from gridkit.system.binary import coverage
from gridkit.system.binary.fatbin import Container, DeviceCode, Ptx
from gridkit.system.machine import releases
from gridkit.system.machine.arch import parse_list
from tests.support.machines import driver, version


def arch(text):
    return parse_list(text).targets[0].arch


def container(cubins="", ptx="", isa="9.0"):
    entries = (Ptx(arch(name), version(isa)) for name in ptx.split())
    return Container(frozenset(map(arch, cubins.split())), frozenset(entries))


@pytest.mark.parametrize(
    ("cubins", "ptx", "gpu", "cuda", "route"),
    [
        ("8.0", "", "8.9", "13.0", "native"),
        ("8.6", "", "8.0", "13.0", "missing"),
        ("10.0", "", "12.0", "13.0", "missing"),
        ("8.0", "8.0", "12.0", "13.0", "ptx"),
        ("8.0", "8.0", "12.0", "12.8", "ptx_too_new"),
        ("9.0", "9.0", "8.6", "13.0", "missing"),
        ("9.0a", "9.0a", "9.0", "13.0", "native"),
        ("9.0a", "9.0a", "10.0", "13.0", "missing"),
        ("10.0a", "", "10.3", "13.0", "missing"),
        ("10.0f", "", "10.3", "13.0", "native"),
        ("10.0f", "10.0f", "12.0", "13.0", "missing"),
        ("8.0", "", "8.7", "13.0", "missing"),
        ("8.0", "", "8.7", "13.2", "native"),
        ("8.7", "", "8.9", "13.2", "missing"),
        ("6.0", "", "6.2", "12.0", "missing"),
    ],
)
def test_which_code_runs_where(cubins, ptx, gpu, cuda, route):
    assert coverage.route(container(cubins, ptx), arch(gpu), version(cuda)).value == route


@pytest.mark.parametrize(
    ("isa", "cuda"),
    [("6.4", "10.1"), ("7.8", "11.8"), ("8.5", "12.5"), ("8.8", "12.9"), ("9.3", "13.3")],
)
def test_ptx_versions(isa, cuda):
    assert str(releases.cuda_of_ptx(version(isa))) == cuda


def test_every_container_must_cover_the_gpu_and_both_sides_are_named():
    code = DeviceCode(Counter([container("7.5 8.0"), container("7.5")]))
    machine = driver(86, 75)
    (finding,) = coverage.judge("it", code, machine.gpus[0], machine, "make")
    assert (finding.code, finding.severity) == ("arch_missing", "error")
    assert "Card86, 8.6" in finding.message
    assert "1 of its 2 parts hold only cubins for 7.5 and" in finding.message
    assert "TORCH_CUDA_ARCH_LIST='7.5;8.6' make" in finding.fix
