"""The repairs of setup.py. Each flag that comes out is given to the real nvcc."""

import os
import subprocess

import pytest

from gridkit.extensions.hook import standard
from gridkit.extensions.hook.request import Request
from gridkit.extensions.install import requirements
from tests.support.helpers import python, real_toolkit


def nvcc_steps(*flags):
    command = [real_toolkit().nvcc, "--dryrun", "-c", "-x", "cu", os.devnull, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("least", "given", "result"),
    [
        ("202002", ["-std=c++14"], ["-std=c++20"]),
        ("202002", ["--std", "c++17"], ["--std", "c++20"]),
        ("202002", ["-Xcompiler=-fPIC,-std=gnu++1y"], ["-Xcompiler=-fPIC,-std=gnu++20"]),
        ("201703", ["-std=c++11"], ["-std=c++17"]),
        ("201703", ["-std=c++17"], ["-std=c++17"]),
        ("201703", ["-std=c++20", "-I/opt/c++11/include"], ["-std=c++20", "-I/opt/c++11/include"]),
    ],
)
def test_the_standard_is_raised_only_as_far_as_torch_needs(tmp_path, least, given, result):
    (tmp_path / "include/ATen").mkdir(parents=True)
    (tmp_path / "include/ATen/ATen.h").write_text(f"#if __cplusplus < {least}L")
    flags = list(given)
    repair = standard.raise_to_torchs([flags], tmp_path)
    assert (flags, repair is None) == (result, given == result)
    nvcc_steps(*flags)


ASK = """import torch
print(torch.cuda.is_available(), end=" ")
if torch.cuda.is_available():
    print(torch.cuda.get_device_capability(), torch.cuda.get_device_properties(1).major)
"""


@pytest.mark.parametrize(
    ("name", "repair", "printed"),
    [
        ("setup.py", True, "True (8, 6) 9"),
        ("train.py", True, "False"),
        ("setup.py", False, "False"),
    ],
)
def test_only_a_setup_py_hears_of_gpus_that_are_not_here(tmp_path, name, repair, printed):
    (tmp_path / name).write_text(ASK)
    (tmp_path / "sitecustomize.py").write_text("print('theirs', end=' ')")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(tmp_path)}
    done = python(tmp_path / name, env=env | Request("8.6;9.0+PTX", repair).variables(env))
    assert done.stdout.strip() == f"theirs {printed}", done.stderr


def test_the_hook_and_the_drop_ins_start_together(tmp_path):
    count = "[getattr(f, 'name', '') for f in sys.meta_path].count('torch.utils.cpp_extension')"
    (tmp_path / "probe.py").write_text(f"import sys, spconv; print({count})")
    (tmp_path / "sitecustomize.py").write_text("print('theirs', end=' ', flush=True)")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    env |= Request().variables(env)
    done = python("-m", "gridkit.compat", tmp_path / "probe.py", env=env)
    assert done.stdout == "theirs theirs 1\n", done.stderr


def test_only_missing_build_requirements_are_fetched(tmp_path):
    wanted = ["torch==1.4", "setuptools", "absent>=2", "other; os_name == 'nt'"]
    (tmp_path / "pyproject.toml").write_text(f"[build-system]\nrequires = {wanted}")
    assert requirements.declared(tmp_path) == ["absent>=2"]


@pytest.mark.parametrize(
    ("module", "fetched"),
    [("pkg_resources", ["setuptools<81"]), ("some_tool", ["Some-Tool>1"]), ("guessed", [])],
)
def test_a_missing_module_is_never_fetched_on_a_guess(tmp_path, module, fetched):
    (tmp_path / "requirements.txt").write_text("# tools\n-r more.txt\nSome-Tool>1  # for setup.py")
    log = f"ModuleNotFoundError: No module named '{module}'"
    assert requirements.shown_by(log, tmp_path) == fetched
