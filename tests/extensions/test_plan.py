import os
import subprocess
from dataclasses import replace

import pytest

from gridkit.base.findings import FindingError
from gridkit.cli import main
from gridkit.extensions.install import pip, sources
from gridkit.extensions.plan import plan_for_torch
from gridkit.extensions.variables import variables
from gridkit.system.python.interpreter import Python
from gridkit.system.python.torch_build import TorchBuild
from gridkit.toolchain import toolkits
from tests.support.helpers import real_toolkit
from tests.support.machines import gcc, machine, version


def python(site, cuda):
    torch = TorchBuild("2.6.0", cuda and version(cuda))
    return Python(site / "python", version("3.11"), (site,), torch, site / "torch")


@pytest.mark.parametrize(
    ("toolkits", "cuda", "chosen"),
    [
        (["13.0", "12.4"], "12.1", "12.4"),
        (["12.4", "13.0"], "13.0", "13.0"),
        (["12.4"], "13.0", None),
    ],
)
def test_the_toolkit_goes_with_torch(tmp_path, toolkits, cuda, chosen):
    plan = plan_for_torch(
        machine([86], toolkits, processors=64, memory=10 << 30), python(tmp_path, cuda)
    )
    assert (plan.toolkit and str(plan.toolkit.version), bool(plan.fetch)) == (
        chosen,
        not chosen,
    )
    assert plan.jobs == 3


@pytest.mark.parametrize(
    ("facts", "cuda", "fix"),
    [
        (machine([86], ["13.0"], env={"GRIDKIT_FETCH": "0"}), "12.4", "conda create"),
        (machine([86], ["13.0"]), "11.8", "install CUDA 11.8"),
        (machine([70], ["13.0", "12.4"]), "13.0", "torch for another CUDA"),
        (machine([86], ["13.0"], cuda="12.4"), "13.0", "Upgrade the driver"),
    ],
)
def test_where_none_can_the_fix_is_given(tmp_path, facts, cuda, fix):
    with pytest.raises(FindingError, match=fix):
        plan_for_torch(facts, python(tmp_path, cuda))


def test_the_variables_repair_torchs_traps_and_can_be_set_twice(tmp_path):
    site = tmp_path / "my site"
    for name in (
        "nvidia/cublas/include/cublas.h",
        "nvidia/cublas/lib/libcublas.so.12",
        "torch/utils/cpp_extension.py",
    ):
        (site / name).parent.mkdir(parents=True)
        (site / name).write_text("supported_arches = ['8.6', '9.0']")
    facts, environment = (
        replace(machine([86, 120], ["12.8"]), compiler=gcc(15)),
        python(site, "12.6"),
    )
    plan = plan_for_torch(facts, environment)
    env = {"XDG_CACHE_HOME": str(tmp_path), "NVCC_APPEND_FLAGS": "-lineinfo", "CPATH": "/mine"}
    found = variables(plan, env)
    assert (found["TORCH_CUDA_ARCH_LIST"], found["CXX"]) == ("8.6", "/usr/bin/g++-11")
    assert found["NVCC_APPEND_FLAGS"].startswith("-lineinfo -gencode=arch=compute_86,code=sm_86")
    assert "code=compute_120" in found["NVCC_APPEND_FLAGS"]
    assert found["CPATH"] == f"/mine:{site}/nvidia/cublas/include"
    assert any(
        os.path.isfile(f"{folder}/libcublas.so") for folder in found["LIBRARY_PATH"].split(":")
    )
    assert variables(plan, env | found) == found


def test_a_private_copy_has_no_stale_output_and_keeps_its_surroundings(tmp_path):
    names = [
        "setup.py",
        "build/old.o",
        "ops.egg-info/x",
        "ops/_C.cpython-311-x.so",
        "ops/build/a.py",
        "../common/a.h",
        "../../VERSION",
    ]
    for name in names:
        (path := tmp_path / "repo/extensions/ops" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "repo/extensions/ops/ops/shared").symlink_to(tmp_path / "repo/extensions/common")
    copy = sources.private_copy(tmp_path / "repo/extensions/ops", tmp_path / "scratch")
    assert [name for name in names if not (copy / name).exists()] == names[1:4]

    header = sources.own(copy / "../common/a.h", sources.root_of(copy))
    header.write_text("edited")
    assert (copy / "../common/a.h").read_text() == "edited"
    assert (tmp_path / "repo/extensions/common/a.h").read_text() == ""


def test_arguments_that_only_pip_install_knows_are_kept_from_pip_wheel():
    given = ["--user", "--target", "x", "--prefix=y", "-i", "url", "-Cname=1"]
    assert pip.for_wheel(given) == ["-i", "url", "-Cname=1"]


@pytest.mark.parametrize(
    "args", [["./missing"], ["/"], ["name", "--", "-e"], ["name", "--gpu", "x"]]
)
def test_wrong_usage(args):
    assert main(["install", *args]) == 2


def test_a_folder_without_an_extension_is_refused(tmp_path, capsys):
    (tmp_path / "lib/ops").mkdir(parents=True)
    (tmp_path / "lib/ops/setup.py").touch()
    assert main(["install", str(tmp_path)]) == 2
    assert "found neither" in " ".join(capsys.readouterr().err.split())


def test_nothing_is_built_from_a_home_or_a_folder_of_repositories(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("one", "two"):
        (tmp_path / "home/src" / name / ".git").mkdir(parents=True)
        (tmp_path / "home/src" / name / "setup.py").write_text("import torch; ext_modules = []")
    said = {"home": "a folder for everything", "home/src": "found 2 repositories"}
    for folder, words in said.items():
        assert main(["install", "--dry-run", str(tmp_path / folder)]) == 2
        assert words in " ".join(capsys.readouterr().err.split())
    (tmp_path / "home/src/.git").mkdir()  # Now they are its submodules.
    assert main(["install", "--dry-run", "--gpu=8.0", str(tmp_path / "home/src")]) != 2


def test_the_exports_can_be_evaluated(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "it's $here"))
    assert main(["env", "--gpu", "8.0"]) == 0
    script = capsys.readouterr().out + "printenv CPATH"
    shown = subprocess.check_output(["sh", "-c", script], env={"PATH": os.environ["PATH"]})
    assert f"{tmp_path}/it's $here/gridkit/repairs/" in shown.decode()


@pytest.mark.parametrize("folder", ["compilers", "my compilers"])
def test_nvcc_finds_the_compiler_that_the_variables_name(tmp_path, folder):
    real = real_toolkit()
    link = tmp_path / folder / "our-g++"
    link.parent.mkdir()
    link.symlink_to(real.host.executable)
    host = replace(real.host, command=(str(link),))
    facts = machine([86], [replace(real, host=host)])
    environment = python(tmp_path, str(real.version))
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    env |= variables(plan_for_torch(facts, environment), env)
    command = [real.nvcc, "--dryrun", "-c", "-x", "cu", os.devnull]
    steps = subprocess.run(command, env=env, capture_output=True, text=True)
    assert steps.returncode == 0 and "our-g++" in steps.stderr, steps.stderr
    # BuildExtension looks at the toolkit again, under the variables of `gridkit install`.
    assert toolkits.examine(real.nvcc, env, [real.host]).problem is None
