import os
import shlex
import subprocess
import sys
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from gridkit.base.findings import FindingError
from gridkit.build.user_torch import torch_warnings
from gridkit.extensions.plan import plan_for_torch
from gridkit.system.binary.fatbin import Container, DeviceCode, Ptx
from gridkit.system.machine.arch import Arch, archs
from gridkit.system.python import interpreter, torch_fit, torch_wheels
from gridkit.system.python.interpreter import Python
from gridkit.system.python.torch_build import TorchBuild
from tests.support.machines import driver, machine, version


def environment(torch, cuda, **changes):
    build = TorchBuild(torch, cuda and version(cuda))
    return replace(Python(Path("/my env/python"), version("3.11"), (), build), **changes)


def command(finding):
    return shlex.split(finding.fix.rpartition(": ")[2])


@pytest.mark.parametrize(
    ("torch", "cuda", "gpus", "driver_cuda", "codes", "wanted"),
    [
        ("2.6.0+cu124", "12.4", [120], "12.8", ["arch_missing"], "2.7.1+cu128"),
        ("2.14.1+cu130", "13.0", [70], "13.0", ["arch_missing"], "2.14.1+cu126"),
        ("2.14.0+cu130", "13.0", [70], "12.4", ["arch_missing", "driver"], "2.14.0+cu126"),
        ("2.14.1+cu130", "13.0", [120], "12.8", ["driver"], "2.11.0+cu128"),
        ("2.14.1+cu130", "13.0", [70, 120], "13.0", ["arch_missing"], "2.10.0+cu128"),
        ("2.14.1+cu130", "13.0", [61, 70, 70], "13.0", ["arch_missing"], "2.14.1+cu126"),
        ("2.14.1+cu130", "13.0", [86], "11.4", ["driver"], "2.7.1+cu118"),
        ("2.6.0+cu124", "12.4", [121], "13.0", ["arch_missing"], "2.8.0+cu129"),
        ("2.13.0+cpu", None, [89], "13.1", ["cpu_only_build"], "2.13.0+cu130"),
        ("2.13.0+cpu", None, [89], None, ["cpu_only_build"], "2.13.0+cu126"),
    ],
)
def test_each_cause_comes_once_with_a_torch_that_fits(
    torch, cuda, gpus, driver_cuda, codes, wanted
):
    findings = torch_fit.judge(environment(torch, cuda), driver(*gpus, cuda=driver_cuda))
    assert [finding.code for finding in findings] == codes
    index = "https://download.pytorch.org/whl/" + wanted.partition("+")[2]
    pip = ["/my env/python", "-m", "pip", "install", f"torch=={wanted}", "--index-url", index]
    assert all(command(finding) == pip for finding in findings)


@pytest.mark.parametrize(
    ("changes", "gpus", "driver_cuda", "words"),
    [
        ({"version": version("3.14")}, [120], "12.8", "torch==2.9.1+cu128 "),
        ({"processor": "aarch64"}, [110], "13.0", "torch==2.9.1+cu130 "),
        ({"processor": "aarch64", "packages": {"torchvision"}}, [90], "12.6", "--force-reinstall"),
        ({"packages": {"nvidia_cudnn_cu12", "nvidia_cudnn_cu13"}}, [90], "12.6", "--force-rein"),
        ({"made_by_uv": True}, [90], "12.6", "uv pip install --python '/my env/python' torch=="),
        ({"version": version("3.14")}, [86], "11.8", "get driver 560.28 or later"),
        ({}, [61, 120], "13.0", "use only GPU 1 (Card120, 12.0), through CUDA_VISIBLE_DEVICES"),
        ({}, [35], "11.4", "build torch from source"),
        ({"processor": "ppc64le"}, [70], "12.4", "build torch from source"),
    ],
)
def test_the_advice_fits_the_environment(changes, gpus, driver_cuda, words):
    user = environment("2.6.0+cpu", None, **changes)
    assert words in torch_fit.advice(user, driver(*gpus, cuda=driver_cuda))


@pytest.mark.parametrize(
    ("gpu", "driver_cuda", "said"),
    [
        (86, "12.0", []),
        (120, "12.8", [("arch_missing", "note")]),
        (90, "12.2", [("ptx_too_new", "error")]),
        (75, "12.8", [("arch_missing", "error")]),
    ],
)
def test_what_torch_holds_counts_and_not_its_version(monkeypatch, gpu, driver_cuda, said):
    part = Container(archs(80), frozenset([Ptx(Arch(8, 0), version("8.4"))]))
    monkeypatch.setattr(TorchBuild, "code", DeviceCode(Counter([part])))
    findings = torch_fit.judge(environment("2.6.0+cu124", "12.4"), driver(gpu, cuda=driver_cuda))
    assert [(finding.code, finding.severity) for finding in findings] == said


def test_the_installed_build_is_never_the_advice():
    user = environment("2.14.1+cu130", "13.0")
    assert "torch==2.14.1+cu126" in torch_fit.advice(user, driver(75, cuda="13.0"))
    (finding,) = torch_fit.judge(user, driver(61, 120))
    assert finding.fix.startswith("Use only GPU 1 (Card120, 12.0), through CUDA_VISIBLE_DEVICES")
    assert "pip" not in finding.fix


def test_an_extension_is_refused_only_for_gpus_that_it_is_to_run_on():
    user = environment("2.6.0+cu124", "12.4")
    with pytest.raises(FindingError, match=r"torch==2\.7\.1\+cu128"):
        plan_for_torch(machine([120], ["12.8"]), user)

    elsewhere = machine([], ["12.8"], cuda=None, env={"TORCH_CUDA_ARCH_LIST": "12.0"})
    (notice,) = (n for n in plan_for_torch(elsewhere, user).notices if n.code == "arch_missing")
    assert (notice.severity, "torch==2.7.1+cu128" in notice.fix) == ("warning", True)

    both = machine([86, 120], ["12.8"])
    shown, other = both.machine.gpus
    one_hidden = replace(both.machine, gpus=(shown, replace(other, index=None)))
    assert plan_for_torch(replace(both, machine=one_hidden), user).toolkit


def write_wheel(folder, name, release, **files):
    record = f"{name}-{release}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
        wheel.writestr(f"{record}/METADATA", metadata)
        wheel.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{record}/RECORD", "")
        for module, text in files.items():
            wheel.writestr(f"{name}/{module}.py", text)


@pytest.fixture
def venv(tmp_path, monkeypatch):
    """An empty environment, which stands in for the one that gridkit runs in."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(interpreter.sys, "executable", str(tmp_path / "env/bin/python"))
    return tmp_path / "env"


@pytest.mark.slow
def test_pip_replaces_torch_and_its_companions_with_the_printed_line(tmp_path, request):
    outer_pip = [sys.executable, "-m", "pip", "--python"]
    venv = request.getfixturevalue("venv")
    for folder, tag, cuda in (("pypi", "", "13.0"), ("cu126", "+cu126", "12.6")):
        (index := tmp_path / folder).mkdir()
        text = f"__version__ = '2.13.0+cu{cuda.replace('.', '')}'\ncuda = '{cuda}'\n"
        write_wheel(index, "torch", f"2.13.0{tag}", version=text)
        write_wheel(index, "torchvision", f"0.28.0{tag}")
        write_wheel(index, "torchaudio", f"2.11.0{tag}")
    first = ["install", "--no-index", *(tmp_path / "pypi").iterdir()]
    subprocess.run([*outer_pip, venv, *first], check=True)
    v100 = driver(70, cuda="13.0")

    (warning,) = torch_warnings(v100, os.environ | {"PYTHONPATH": "/tmp/pip-build-env-x/site"})
    assert (warning.code, warning.severity) == ("arch_missing", "warning")
    interpreter, _, _, *arguments, _, _ = command(warning)
    local_index = ["--no-index", "-f", tmp_path / "pypi", "-f", tmp_path / "cu126"]
    subprocess.run([*outer_pip, interpreter, *arguments, *local_index], check=True)

    installed = sorted(path.stem for path in venv.glob("lib/*/site-packages/*.dist-info"))
    assert installed == [
        "torch-2.13.0+cu126",
        "torchaudio-2.11.0+cu126",
        "torchvision-0.28.0+cu126",
    ]
    assert torch_warnings(v100) == []


def test_a_torch_that_pip_has_yet_to_install_is_judged(venv):
    isolated = os.environ | {"PYTHONPATH": "/tmp/pip-build-env-x/site"}
    (warning,) = torch_warnings(driver(75, cuda="12.2"), isolated)
    assert "torch==2.14.1+cu126" in warning.fix
    assert torch_warnings(driver(75, cuda="13.0"), isolated) == []
    assert torch_warnings(driver(75, cuda="12.2")) == []


def test_the_table_agrees_with_a_real_torch():
    user = interpreter.examine(os.environ.get("GRIDKIT_TEST_PYTHON"))
    published = torch_wheels.published(user.version, user.processor)
    listed = [wheel for wheel in published if wheel.version == user.torch.version]
    if not listed:
        pytest.skip(f"{user.torch} is not in the table")
    in_every_part = frozenset.intersection(*(part.cubins for part in user.torch.code.containers))
    assert in_every_part == listed[0].cubins
