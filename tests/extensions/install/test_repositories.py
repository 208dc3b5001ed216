"""Real installs of several projects, of editable ones, and with CMake."""

import subprocess
import tarfile

import pytest

from tests.support.projects import (
    PYTHON_ONLY,
    commit,
    gridkit,
    module,
    said,
    setup_py,
    value_of,
    write,
)

pytestmark = pytest.mark.slow


def project(folder, name, source=None, first="", more=""):
    text = setup_py(f'[CppExtension("{name}", ["a.cpp"])]', first, more)
    files = {"setup.py": text.replace('"toy"', f'"{name}"'), "a.cpp": source or module(name)}
    return write(folder, files)


def rows(report):
    return {row["target"].rpartition("/")[2]: row["installed"] for row in report["projects"]}


def test_a_repository_in_the_order_of_its_needs_and_past_a_failure(place):
    root = place.folder / "paper"
    project(root / "libs/a", "late", first="import early")
    project(root / "libs/b", "early")
    project(root / "libs/c", "broken", "#error no")
    assert len(said(gridkit(place, "doctor", root, status=1), "error").splitlines()) == 3
    needy = PYTHON_ONLY.replace("])", "], install_requires=['broken'])")
    write(root, {"setup.py": needy, "toy.py": ""})

    report = gridkit(place, "install", root, status=1)
    expected = {"paper": False, "a": True, "b": True, "c": False}
    assert (rows(report), report["installed"]) == (expected, False)
    assert "broken: is needed, and could not be installed" in said(report, "error")
    assert [line.split()[0] for line in report["printed"].splitlines()[-3:]] == [
        "installed",
        "installed",
        "FAILED",
    ]
    assert value_of(place, "late") == value_of(place, "early") == 1


def test_a_list_whose_project_needs_extensions_by_url_and_by_name(place):
    base = project(place.folder / "base", "base")
    write(base, {"pyproject.toml": '[build-system]\nrequires = ["setuptools"]'})
    (index := place.folder / "index").mkdir()
    with tarfile.open(index / "named-1.tar.gz", "w:gz") as archive:
        archive.add(project(place.folder / "named", "named"), "named-1")
    needs = [f"base @ {base.as_uri()}", "named", "torch==1.7"]
    setup = PYTHON_ONLY.replace("toy", "top").replace("])", f"], install_requires={needs})")
    files = {"top/setup.py": setup, "top/top.py": "import base, named\nV = 1"}
    write(place.folder, files | {"r.txt": f"--no-index\n-f {index}\n./top\n"})

    report = gridkit(place, "install", "-r", "r.txt")
    assert rows(report) == {"top": True, "base": True, "named": True}
    assert "set aside, as your torch never changes: torch==1.7" in said(report, "warning")
    assert value_of(place, "top") == 1


def test_an_editable_install_with_a_repair_and_its_rebuild(place):
    old = module("ops", first="__global__ void k() {}\nvoid wait() { cudaThreadSynchronize(); }")
    first = 'open("det/version.py", "w").write("V = 7")'
    setup = setup_py('[CUDAExtension("det.ops", ["k.cu"])]', first, 'packages=["det"],')
    files = {"setup.py": setup, "k.cu": old, "det/__init__.py": "from . import ops, version"}
    root = write(place.folder / "my det", files)

    plain = gridkit(place, "install", root)
    assert "install -e" in said(plain, "note") and plain["patch"]
    report = gridkit(place, "install", "-e", root)
    assert report["from_cache"] and report["repairs"] == plain["repairs"]
    assert all((root / name).read_text() == text for name, text in files.items())
    assert not (place.site / "det").exists()
    shown = place.run("-c", "import det; print(det.version.V, det.ops.__file__)").stdout
    assert shown.startswith(f"7 {root}/det/ops.")
    assert gridkit(place, "rebuild", "toy")["packages"][0]["status"] == "fits"

    write(root, {"setup.py": setup.replace("V = 7", "V = 8")})
    (rebuilt,) = gridkit(place, "rebuild", "toy", "--gpu=9.0")["packages"]
    assert (rebuilt["status"], (root / "det/version.py").read_text()) == ("rebuilt", "V = 8")
    assert gridkit(place, "doctor", "toy", "--gpu=9.0")["extensions"][0]["cubins"] == ["9.0"]


def test_a_submodule_is_fetched_into_the_copy_or_named_at_once(place):
    commit(vec := write(place.folder / "vec", {"vec.h": "#define ANSWER 42"}))
    source = module("sub", "ANSWER", '#include "third_party/vec/vec.h"')
    root = project(place.folder / "sub", "sub", source)
    commit(write(root, {".gitmodules": '[submodule "v"]\npath = third_party/vec\nurl = ../vec'}))
    pinned = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=vec, text=True).strip()
    link = ["git", "update-index", "--add", "--cacheinfo", f"160000,{pinned},third_party/vec"]
    subprocess.run(link, cwd=root, check=True)
    commit(write(vec, {"vec.h": "#define ANSWER 43"}))

    assert [each["name"] for each in gridkit(place, "install", root)["repairs"]] == ["submodule"]
    assert (value_of(place, "sub"), (root / "third_party").exists()) == (42, False)
    vec.rename(place.folder / "gone")
    report = gridkit(place, "install", root, status=1)
    assert "submodule update --init" in said(report, "error")
    assert "building" not in report["printed"]


def test_cmake_gets_the_plan(place):
    lists = """cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 35)
project(cm LANGUAGES CXX CUDA)
set(CMAKE_CXX_STANDARD 14)
find_package(Torch CONFIG REQUIRED)
find_package(Python COMPONENTS Development.Module REQUIRED)
Python_add_library(cm MODULE a.cpp k.cu WITH_SOABI)
target_compile_options(cm PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++14>)
target_link_libraries(cm PRIVATE ${TORCH_LIBRARIES})
install(TARGETS cm DESTINATION .)
"""
    settings = """[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"
[project]
name = "cm"
version = "1"
"""
    files = {"a.cpp": module("cm", "__cplusplus / 100"), "k.cu": "__global__ void k() {}"}
    root = write(place.folder / "cm", files | {"CMakeLists.txt": lists, "pyproject.toml": settings})
    (extension,) = gridkit(place, "install", root)["extensions"]
    assert extension["cubins"] == ["8.6"]
    assert place.run("-c", "import torch, cm; print(cm.V)").stdout == "2020\n"


def test_a_just_in_time_build_is_repaired_on_a_copy_and_imports_by_name(place):
    # As pybind11 3 makes it, in two phases, which leaves it out of sys.modules.
    source = """#include <Python.h>
#include "box.h"
int fill(PyObject* made) { return PyModule_AddIntConstant(made, "V", Box<int>().value); }
static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void*)fill}, {0, 0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plugin", 0, 0, 0, slots};
PyMODINIT_FUNC PyInit_plugin() { return PyModuleDef_Init(&definition); }
"""
    header = "template <class T>\nstruct Box {\n  Box<T>() : value(5) {}\n  T value;\n};\n"
    program = """import importlib, sys
from torch.utils.cpp_extension import load
load("plugin", ["plugin.cpp"])
print(importlib.import_module("plugin").V)
"""
    write(place.folder, {"plugin.cpp": source, "box.h": header, "use.py": program})
    write(place.folder, {"jit/plugin/lock": ""})
    command = "-m", "gridkit", "env", "--gpu=8.6", place.folder / "env/bin/python", "use.py"
    first, second = (
        place.run(*command, TORCH_EXTENSIONS_DIR=str(place.folder / "jit")) for _ in range(2)
    )
    assert (first.stdout, second.stdout) == ("5\n", "5\n"), first.stderr
    assert "repaired [template_constructor]" in first.stderr
    assert (place.folder / "box.h").read_text() == header


LIBRARIES = """#include <google/dense_hash_map>
#include <Eigen/Core>
#include <eigen3/Eigen/Geometry>
int count() {
  google::dense_hash_map<int, int> table;
  table.set_empty_key(-1);
  table[4] = Eigen::Vector2i(3, 4).sum();
  return table[4];
}"""


def test_missing_header_libraries_are_fetched_unless_that_is_forbidden(place):
    root = project(place.folder / "paper", "hashed", module("hashed", "count()", LIBRARIES))
    assert "apt install" in said(
        gridkit(place, "install", root, status=1, GRIDKIT_FETCH="0"), "error"
    )
    report = gridkit(place, "install", root)
    assert {each["name"] for each in report["repairs"]} == {"header_library"}
    assert value_of(place, "hashed") == 7

    # A just-in-time build takes them from the cache.
    load = f"from torch.utils.cpp_extension import load; print(load('hashed', ['{root}/a.cpp']).V)"
    python = place.folder / "env/bin/python"
    done = place.run("-m", "gridkit", "env", "--gpu=8.6", python, "-c", load, GRIDKIT_FETCH="0")
    assert done.stdout.split() == ["7"], done.stderr
    assert "eigen-3.4" in place.run("-m", "gridkit", "cache", "clear", "toolchains").stdout
