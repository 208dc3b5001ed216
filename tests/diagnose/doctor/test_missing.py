"""Why a compiled module is missing. Python itself is asked whether it is."""

import importlib.metadata
import os
import subprocess
from pathlib import Path

import pytest

from gridkit.cli import main
from tests.diagnose.doctor.packages import (
    OLD_SUFFIX,
    SUFFIX,
    command_of,
    import_error,
    install,
    module_source,
    wheel,
    write,
)

NEEDS_IT = {"ops/__init__.py": "from . import _C"}
GUARDED = "try:\n    from . import _C\nexcept ImportError:\n    "
SETUP = "from torch.utils.cpp_extension import CUDAExtension\nCUDAExtension(%s, sources=['k.cu'])"
CHECKOUT = NEEDS_IT | {"setup.py": SETUP % "'ops._C'", "k.cu": ""}


def missing(findings):
    (finding,) = findings
    assert (finding["code"], finding["severity"]) == ("extension_missing", "error")
    return finding


@pytest.mark.parametrize(
    "text",
    [
        "from . import _C",
        "import ops._C as C",
        "from ._C import nms",
        GUARDED + "raise ImportError('build it')",
        "import importlib\nC = importlib.import_module('._C', __name__)",
        "C = loader.load_ext('_C', ['nms'])",
    ],
)
def test_never_built(site, ask, text):
    install(site, "my-ops", {"ops/__init__.py": text, "ops/_C/kernel.cu": ""})
    finding = missing(ask("ops"))
    assert "imports ops._C, which was never built" in finding["message"]
    assert finding["fix"].endswith("gridkit install my-ops==1.0 -- --no-binary my-ops")


def test_each_name_of_a_package_gives_the_same_finding(site, ask):
    install(site, "my-ops", NEEDS_IT)
    missing(ask("ops", "ops._C", "My_Ops"))


@pytest.mark.parametrize(
    ("files", "severities"),
    [
        ({"__init__.py": GUARDED + "pass"}, ["note"]),
        ({"__init__.py": GUARDED + "pass", "k.cu": ""}, ["note"]),
        ({"__init__.py": GUARDED + "cpp_extension.load()", "k.cu": ""}, ["warning"]),
        ({"__init__.py": "def fast():\n    from . import _C"}, ["note"]),
        ({"__init__.py": "if TYPE_CHECKING:\n    from . import _C"}, []),
        ({"__init__.py": "_C = {}", "use.py": "from . import _C"}, []),
        ({"__init__.py": "from .config import _C", "config.py": "_C = {}"}, []),
        ({"__init__.py": "from . import _ext", "_ext.py": ""}, []),
        ({"__init__.py": "from ._version import v", "example.c": ""}, []),
        ({"__init__.py": "", "apex.py": "import fused_layer_norm_cuda, torch._C"}, []),
        ({"__init__.py": "", "old.py": "print 'import _C'"}, []),
    ],
)
def test_what_needs_no_binary_has_no_error(site, ask, files, severities):
    install(site, "ops", {f"ops/{name}": text for name, text in files.items()})
    assert [finding["severity"] for finding in ask("ops")] == severities


def test_an_optional_module_that_is_asked_for_is_missing(site, ask):
    install(site, "ops", {"ops/__init__.py": GUARDED + "pass"})
    missing(ask("ops._C"))


def test_a_misspelt_module_is_wrong_usage(site, tmp_path):
    install(site, "ops", NEEDS_IT)
    assert main(["doctor", "ops.lyaers", "--python", str(tmp_path / "env")]) == 2


@pytest.mark.parametrize("kind", ["in place", "path", "hook"])
def test_a_checkout_that_was_never_built(site, ask, tmp_path, module, kind):
    project = write(Path.cwd() if kind == "in place" else tmp_path / "my project", CHECKOUT)
    if kind == "path":
        install(site, "ops", {"ops.pth": str(project)}, editable=project)
    elif kind == "hook":
        hook = f"MAPPING: dict[str, str] = { ({'ops': str(project / 'ops')})!r}\n"
        install(site, "ops", {"__editable___ops_finder.py": hook}, editable=project)
    assert missing(ask("ops"))["fix"].endswith(f"gridkit install -e '{project}'")
    write(project, {f"ops/_C{OLD_SUFFIX}": module})
    finding = missing(ask("ops._C"))
    assert "was built for Python 3.8" in finding["message"]
    assert finding["fix"].endswith(f"gridkit install -e '{project}'")
    write(project, {f"ops/_C{SUFFIX}": module})
    assert ask("ops") == []


@pytest.mark.parametrize("target", [".", "../my work/"])
def test_a_project_folder_gets_the_finding_of_its_package(site, ask, module, target):
    write(Path.cwd(), CHECKOUT)
    assert missing(ask(target)) == missing(ask("ops"))
    write(Path.cwd(), {f"ops/_C{SUFFIX}": module})
    assert ask(target) == []


@pytest.mark.parametrize(
    ("name", "binary"), [("'ops._C'", "ops/_C"), ("'_C'", "_C"), ("computed", "ops/_C")]
)
def test_a_project_folder_is_fine_once_it_is_installed(site, ask, module, name, binary):
    write(Path.cwd(), {"ops/__init__.py": "", "k.cu": "", "setup.py": SETUP % name})
    assert "never built" in missing(ask("."))["message"]
    write(Path.cwd(), {f"build/lib.linux/{binary}{SUFFIX}": module})
    (finding,) = ask(".")
    assert (finding["code"], finding["severity"]) == ("extension_missing", "warning")
    assert "the build left it at" in finding["message"]
    install(site, "ops", {"ops/__init__.py": "", f"{binary}{SUFFIX}": module})
    assert ask(".") == []


def test_a_project_folder_that_compiles_nothing(site, ask):
    write(Path.cwd(), {"ops/__init__.py": "", "example.c": "", "setup.py": "setup(name='ops')"})
    assert ask(".") == []


def test_the_fix_works_when_pasted(site, ask):
    write(Path.cwd(), CHECKOUT)
    command = command_of(missing(ask("ops")))
    write(site, {"gridkit.py": "import sys; print(sys.argv[1:])"})
    env = {"PATH": os.defpath}
    ran = subprocess.run(command, shell=True, env=env, capture_output=True, text=True, check=True)
    assert ran.stdout == f"{['install', '-e', str(Path.cwd())]}\n"


def test_a_build_that_stayed_in_its_folder(site, ask, module):
    write(Path.cwd(), CHECKOUT | {f"build/lib.linux/ops/_C{SUFFIX}": module})
    assert "the build left it at" in missing(ask("ops._C"))["message"]


def test_a_setup_py_that_computes_its_names(site, ask):
    write(Path.cwd(), {"ops/__init__.py": "", "setup.py": SETUP % "name"})
    assert ask("ops") == []
    write(Path.cwd(), {"csrc/k.cu": ""})
    assert "builds an extension" in missing(ask("ops"))["message"]


def test_a_part_that_is_built_on_request_is_missed_only_if_it_is_named(site, ask, module):
    setup = CHECKOUT["setup.py"] + "\nif WITH_MORE:\n    CUDAExtension('more_cuda', [])"
    more = {"setup.py": setup, "ops/more.py": "import more_cuda", f"ops/_C{SUFFIX}": module}
    write(Path.cwd(), CHECKOUT | more)
    assert ask("ops", "ops/") == []
    assert missing(ask("more_cuda"))["message"].endswith("only if: WITH_MORE")


def test_a_bare_name_leads_to_what_builds_or_imports_it(site, ask):
    write(Path.cwd(), {"extensions/cd/setup.py": SETUP % "name='chamfer'"})
    assert missing(ask("chamfer"))["fix"].endswith(f"install '{Path.cwd()}/extensions/cd'")
    assert missing(ask("extensions.cd"))["fix"].endswith("/extensions/cd'")
    write(Path.cwd() / "lib of ops", CHECKOUT)
    assert missing(ask("ops"))["fix"] == missing(ask("ops._C"))["fix"]
    install(site, "scan", {"scan/__init__.py": "import scan_cuda"})
    assert "install scan==1.0" in missing(ask("scan_cuda"))["fix"]
    assert "github.com/NVIDIA/apex" in missing(ask("fused_layer_norm_cuda"))["fix"]
    assert "give --python" in missing(ask("other_cuda"))["fix"]


@pytest.mark.parametrize("through_the_path", [False, True])
def test_hidden_by_its_sources(site, ask, tmp_path, module, monkeypatch, through_the_path):
    install(site, "ops", NEEDS_IT | {f"ops/_C{SUFFIX}": module})
    assert ask("ops") == []
    project = write(tmp_path / "my project" if through_the_path else Path.cwd(), CHECKOUT)
    if through_the_path:
        monkeypatch.setenv("PYTHONPATH", str(project))
    finding = missing(ask("ops"))
    assert f"finds {project}/ops first" in finding["message"]
    assert "cannot import name '_C'" in import_error(tmp_path / "env", "ops")
    assert import_error(tmp_path / "env", "ops", before=command_of(finding)) == ""


def test_a_folder_that_is_no_package_hides_nothing(site, ask, tmp_path, module):
    install(site, "ops", NEEDS_IT | {f"ops/_C{SUFFIX}": module})
    write(Path.cwd() / "ops", CHECKOUT)
    assert (ask("ops"), import_error(tmp_path / "env", "ops")) == ([], "")


def test_a_deleted_binary_comes_back_with_the_fix(site, ask, tmp_path, module):
    files = NEEDS_IT | {f"ops/_C{SUFFIX}": module}
    install(site, "ops", files)
    (site / f"ops/_C{SUFFIX}").unlink()
    finding = missing(ask("ops", "ops._C"))
    assert "RECORD lists the binary of ops._C" in finding["message"]

    wheel(tmp_path / "ops-1.0-py3-none-any.whl", files)
    # Before Python 3.12, a process that has imported pip can no longer import setuptools.
    (site / "pip").symlink_to(importlib.metadata.distribution("pip").locate_file("pip"))
    offline = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    subprocess.run(command_of(finding), shell=True, env=offline, check=True, capture_output=True)
    assert import_error(tmp_path / "env", "ops") == ""


def test_a_deleted_binary_beside_one_for_another_python(site, ask, module):
    install(site, "ops", NEEDS_IT | {f"ops/_C{SUFFIX}": module})
    other = (site / f"ops/_C{SUFFIX}").rename(site / f"ops/_C{OLD_SUFFIX}")
    message = missing(ask("ops"))["message"]
    assert f"no longer there. {other} is there, but it was built for Python 3.8, and" in message


@pytest.mark.parametrize(
    ("files", "requires", "is_advised"),
    [
        ({}, "", False),
        ({}, "torch>=2", True),
        ({"ops/k.cu": ""}, "", True),
        ({"ops/layers.py": "from torch import nn"}, "", True),
    ],
)
def test_a_rebuild_is_advised_only_near_torch_or_cuda(
    site, doctor, tmp_path, module, files, requires, is_advised
):
    install(site, "my-ops", NEEDS_IT | files | {f"ops/_C{SUFFIX}": module}, requires=requires)
    verdict = doctor("ops", "--python", tmp_path / "env", "--gpu", "8.0")
    assert "cpu_only_build" in verdict.codes("warning" if is_advised else "note")
    assert ("gridkit install" in verdict.said("cpu_only_build")) == is_advised


def test_a_function_that_the_build_left_out(site, ask, tmp_path, workshop):
    source = module_source("_C", "void launch(int); void forward() { launch(1); }")
    binary = workshop.library(tmp_path / "_C.so", source)
    install(site, "ops", NEEDS_IT | {f"ops/_C{SUFFIX}": binary.read_bytes()})
    assert "undefined symbol: _Z6launchi" in import_error(tmp_path / "env", "ops")
    (finding,) = ask("ops")
    assert (finding["code"], finding["severity"]) == ("system_library", "error")
    assert "nothing defines: launch(int)." in finding["message"]

    write(site, {"ops/__init__.py": GUARDED + "pass"})
    assert [finding["severity"] for finding in ask("ops")] == ["note"]
    # The package may load this for all to use.
    workshop.library(site / "ops/libkernels.so", "void launch(int) {}")
    assert ask("ops._C") == []
