"""A newer standard's library must not take the calls of a project's own functions."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from gridkit.base.findings import FindingError
from gridkit.extensions.hook import standard
from gridkit.extensions.repairs.lookup import std_names
from tests.extensions.repairs.test_editing import Project, write
from tests.support.helpers import ROOT
from tests.support.workplace import Workplace

LERP = "template <class T> T lerp(T t, T a, T b) { return a + t * (b - a); }\n"
CALL = "float f() { return lerp(0.25f, 10.f, 20.f); }\n"
HEADERS = "math.h algorithm cstdio functional memory numeric string utility vector"
# Each gives one value under C++11, and without any error another under C++20.
TAKEN = {
    "lerp": (LERP, "return lerp(0.25f, 10.f, 20.f);"),
    "hypot": (
        "template <class T> T hypot(T a, T b, T c) { return a + b + c; }",
        "return hypot(3.0, 4.0) + ::hypot(1.0, 2.0, 2.0);",
    ),
    "clamp": (
        "namespace { float clamp(float low, float high, float x) { return x; } }",
        "using namespace std; return clamp(0.0, 1.0, 9.0) + [](int clamp) { return clamp; }(1);",
    ),
    "beta": (
        "namespace stats { float beta(float a, float b) { return a / (a + b); } }",
        "using namespace std; using namespace stats; return beta(2.0, 3.0) + stats::beta(1., 1.);",
    ),
    "gcd": ("long gcd(long a, long b) { return -1; }", "using namespace std; return gcd(4, 6);"),
    "midpoint": (
        "double midpoint(double a, double b) { return (a + b) / 2; }",
        "using namespace std; return midpoint(1, 2);",
    ),
    "popcount": (
        "int popcount(unsigned char bits) { return __builtin_popcount(bits); }",
        "using namespace std; return popcount(0xFFFu);",
    ),
    "exchange": (
        "int exchange(int a, long b) { return a + b; }",
        "using namespace std; int a = 1; return exchange(a, 2);",
    ),
    "size": (
        "struct Shape { Shape(const std::vector<int>& v) : size(v[0] * v[1]) {} int size; };\n"
        "struct Grid { int size(int) { return 100; } int in() { return size(0); } int out(); };\n"
        "int Grid::out() { return size(0); }\n"
        "namespace geometry { int size(Shape shape) { return shape.size; }\n"
        "int area() { std::vector<int> sides{3, 4}; return size(sides) * sides.size(); } }",
        "return geometry::area() + Grid().in() + Grid().out();",
    ),
    "reduce": (
        "template <class A, class B> int reduce(A first, B last) { return last - first; }",
        "auto values = std::vector<int>{5, 6}; auto a = values.begin(), b = a + 2;\n"
        "return reduce(a, b);",
    ),
    "erase": (
        "template <class List> int erase(List& list, long at) { return list[at]; }",
        "std::vector<int> values{7, 8}; return erase(values, 1);",
    ),
}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    builder = {"utils/cpp_extension.py": "flags = ['-std=c++20']"}
    write(tmp_path / "torch", {"include/ATen/ATen.h": "#if __cplusplus < 202002L", **builder})
    return project


def hook(project, *sources, flags=(), include_dirs=()):
    """What the hook refuses the build with, if it does."""
    paths = [str(source) for source in sources]
    try:
        standard.raise_to_torchs([list(flags)], project.folder / "torch", paths, include_dirs)
    except FindingError as error:
        return str(error)
    return ""


def values(source, year):
    program = source.with_suffix("")
    subprocess.run(["g++", "-w", f"-std=c++{year}", source, "-o", program], check=True)
    return dict(map(str.split, subprocess.check_output(program, text=True).splitlines()))


def test_calls_give_their_old_values_or_the_hook_refuses_them(project):
    text = "".join(f"#include <{header}>\n" for header in HEADERS.split())
    for name, (own, body) in TAKEN.items():
        text += f"{own}\ndouble call_{name}() {{ {body} }}\n"
    prints = "".join(f'printf("{name} %g\\n", call_{name}());\n' for name in TAKEN)
    project.start({"a.cpp": f"{text}int main() {{\n{prints}}}\n"})
    old, repaired = project.original / "a.cpp", project.copy / "a.cpp"

    meant, unrepaired = values(old, 11), values(old, 20)
    assert [name for name in TAKEN if meant[name] == unrepaired[name]] == []
    assert values(repaired, 20) == meant
    assert set(re.findall(r"expected `(\w+)`", hook(project, old))) == set(TAKEN)
    assert hook(project, repaired) == ""


def test_the_table_has_the_year_in_which_the_compiler_gains_each_name(tmp_path):
    names = list(std_names.FUNCTIONS)
    overloaded = {"hypot", "equal", "mismatch", "is_permutation", "search"}
    probe = tmp_path / "probe.cpp"
    probe.write_text("#include <bits/stdc++.h>\n" + "".join(f"using std::{n};\n" for n in names))
    for year in (2014, 2017):
        command = ["g++", f"-std=c++{year % 100}", "-fsyntax-only", probe]
        output = subprocess.run(command, capture_output=True, text=True).stderr
        lacking = {names[int(line) - 2] for line in re.findall(r"probe.cpp:(\d+):\d+: ", output)}
        assert lacking == {each.name for each in std_names.added_between(year, 2020)} - overloaded


@pytest.mark.parametrize(
    "text",
    [
        LERP,
        "namespace cute { template <class T> int size(tuple<T> t) { return size(t); } }",
        f"namespace noise {{ {LERP} {CALL} }}",
        f"namespace glm {{ {LERP} }} float f() {{ return glm::lerp(1.f, 2.f, 3.f); }}",
        f"LIB_NAMESPACE_BEGIN\n{LERP}{CALL}LIB_NAMESPACE_END\n",
        f"struct Noise {{ {LERP} {CALL} }};",
        f"#if __cplusplus < 202002L\n{LERP}#endif\n{CALL}",
        f"#ifdef __cpp_lib_interpolate\nusing std::lerp;\n#else\n{LERP}#endif\n{CALL}",
        "float3 lerp(float3 a, float3 b, float t) { return a; }\n" + CALL,
        "struct Ray { float x; }; Ray lerp(const Ray& a, const Ray& b, float t) {}\n" + CALL,
        "float clamp(float a, float b, float c) {} float f() { return clamp(1, 2, 3); }",
        "using namespace std; float reduce(float a, float b) {} float x = reduce(1, 2);",
        "using namespace std; int gcd(int a, int b, int c) {} int x = gcd(1, 2, 3);",
    ],
)
def test_what_std_cannot_take_is_neither_edited_nor_refused(project, text):
    assert project.start({"a.cpp": text}) == []
    assert hook(project, project.copy / "a.cpp") == ""


@pytest.mark.parametrize(
    "text",
    [
        LERP + "void f() { float v[] = {k * lerp(t, a, b), lerp(t, b, a)}; }",
        LERP + "#define MIX(t) \\\n  w * lerp(t, 0.f, 1.f)\n",
        LERP + "float (*pointer)(float, float, float) = lerp;",
        LERP + "float f() { return lerp<float>(pair<int, int>(1, 2).first, g(a, b), 3); }",
        "template <class T> decltype(T() * 1) lerp(T t, T a, T b) {}" + CALL,
        "template <class T, enable_if_t<!is_int<T>, int> = 0> T lerp(T t, T a, T b) {}" + CALL,
        "#define DEFINE(T) inline T lerp(T t, T a, T b) { return t; }\nDEFINE(double)\n" + CALL,
        f"namespace noise {{ {LERP} }} using noise::lerp; {CALL}",
        f"namespace a {{\n#if X\nvoid g() {{\n#else\nint g() {{\n#endif\n}} }} {LERP}{CALL}",
    ],
)
def test_every_way_to_define_and_to_use_it_is_found(project, text):
    project.start({"a.cpp": text})
    assert project.read() == text.replace("lerp", "own_lerp")


@pytest.mark.parametrize(
    ("flags", "names"),
    [("", "gcd lerp"), ("-std=c++14", "gcd lerp"), ("-std=c++17", "lerp"), ("-std=c++20", "")],
)
def test_only_names_newer_than_the_projects_standard_count(project, flags, names):
    text = f"using namespace std; long gcd(long a, long b) {{}} int x = gcd(4, 6);\n{LERP}{CALL}"
    project.start({"a.cpp": text, "setup.py": f"flags = ['{flags}']"})
    assert set(re.findall(r"own_(\w+)", project.read())) == set(names.split())
    refusal = hook(project, project.original / "a.cpp", flags=flags.split())
    assert re.findall(r"expected `(\w+)`", refusal) == names.split()


def test_the_standard_that_torchs_builder_adds_counts_too(project):
    write(project.folder, {"torch/include/ATen/ATen.h": "#if __cplusplus < 201703L"})
    write(project.original, {"a.cpp": LERP + CALL})
    assert "std::lerp of C++20" in hook(project, project.original / "a.cpp")
    assert hook(project, project.original / "a.cpp", flags=["-std=c++14"]) == ""


def test_the_hook_follows_the_include_path(project):
    write(project.folder, {"lib/noise.h": LERP, "a.cu": f"#include <noise.h>\n{CALL}"})
    unit, folder = project.folder / "a.cu", str(project.folder / "lib")
    for refusal in (
        hook(project, unit, include_dirs=[folder]),
        hook(project, unit, flags=["-I", folder]),
    ):
        assert refusal.startswith(f"{unit}:2: ")
        assert f"{folder}/noise.h:1" in refusal


def test_using_namespace_std_does_not_reach_back_into_a_header(project):
    lines = ['#include "own.h"\n', "using namespace std;\n"]
    files = {"after.cpp": "".join(lines), "before.cpp": "".join(reversed(lines))}
    write(project.folder, {"own.h": "long gcd(long a, long b) {} int x = gcd(4, 6);", **files})
    assert hook(project, project.folder / "after.cpp") == ""
    assert "std::gcd" in hook(project, project.folder / "before.cpp")


def test_the_hook_needs_none_of_gridkits_dependencies():
    code = "from gridkit.extensions.repairs.lookup import rivals, units"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT, check=True)


def test_renaming_reaches_other_units_and_keeps_the_name_in_python(project):
    files = {
        "a.cpp": "double %s(double, double, double);\nfloat f() { return %s(1.f, 2.f, 3.f); }\n",
        "b.cu": 'double %s(double t, double a, double b) {}\nvoid bind() { m.def("lerp", &%s); }\n',
        "c.cpp": "float g() { return lerp(1.f, 2.f, 3.f); }\n",
    }
    project.start({name: text.replace("%s", "lerp") for name, text in files.items()})
    for name, text in files.items():
        assert project.read(name) == text.replace("%s", "own_lerp")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (LERP + "void bind() { EXPORT(m, lerp); }\n", "may export it by its name"),
        ('extern "C" { double lerp(double t, double a, int b) {} }\n', 'it is extern "C"'),
        ("double lerp(double t, double a, int b);\n", "its body is not in the project"),
        (LERP + "auto g(at::Tensor x) { return lerp(x, x, x); }\n", "may mean torch's function"),
        (LERP + LERP.replace("lerp", "own_lerp"), "own_lerp is taken too"),
        (
            LERP + f"struct A {{ {LERP} }}; struct B : A {{ {CALL} }};\n",
            "may mean something else",
        ),
    ],
)
def test_what_cannot_be_renamed_for_certain_stops_the_install(project, text, reason):
    with pytest.raises(FindingError, match=rf"^a\.cpp:\d+: expected `lerp`.*{reason}"):
        project.start({"a.cpp": text + CALL})


def test_a_call_that_only_std_takes_is_explained(project):
    project.start({"a.cpp": LERP + "double f() { return lerp(0.25, 10.f, 20); }\n"})
    command = ["g++", "-fsyntax-only", project.copy / "a.cpp"]
    (finding,) = project.mender.obstacles(
        subprocess.run(command, capture_output=True, text=True).stderr
    )
    assert "write std::" in finding.fix


def test_with_torchs_builder_only_a_file_that_is_compiled_stops_the_install(project):
    text = LERP + CALL + "void bind() { EXPORT(lerp); }\n"
    assert project.start({"a.cpp": text, "setup.py": "import torch.utils.cpp_extension"}) == []
    log = hook(project, project.copy / "a.cpp")
    assert project.mender.after_failure(log) == []
    (finding,) = project.mender.obstacles(log)
    assert finding.subject == "a.cpp:2"
    assert "a macro at a.cpp:3 may export it" in finding.message


def test_a_source_beside_the_project_is_renamed_once_the_hook_names_it(project):
    use = '#include "ops/noise.h"\n' + CALL
    project.start({"a.cpp": '#include "noise.h"\n' + CALL, "noise.h": LERP, "../b.cpp": use})
    assert "own_lerp" in project.read("noise.h")
    assert project.mender.after_failure(hook(project, project.copy / "../b.cpp"))
    assert project.read("../b.cpp") == use.replace("lerp", "own_lerp")
    assert (project.original / "../b.cpp").read_text() == use
    assert hook(project, project.copy / "../b.cpp") == ""


def test_a_source_outside_the_copy_stops_the_install(project):
    write(project.folder, {"far/b.cpp": LERP + CALL})
    project.start({"a.cpp": ""})
    log = hook(project, project.folder / "far/b.cpp")
    assert project.mender.after_failure(log) == []
    (finding,) = project.mender.obstacles(log)
    assert finding.subject == f"{project.folder}/far/b.cpp:2"


MODULE = """
static PyObject* value(PyObject*, PyObject*) { return PyFloat_FromDouble(f()); }
static PyMethodDef methods[] = {{"lerp", value, METH_NOARGS, ""}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", "", -1, methods};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""


@pytest.mark.slow
def test_install_and_gridkit_env_give_the_projects_value(tmp_path, fake_driver):
    place = Workplace(tmp_path, fake_driver)
    shutil.rmtree(place.project)
    source = f"#include <Python.h>\n{LERP}{CALL}{MODULE}"
    write(place.project, {"noise.cpp": source, "softclip/__init__.py": ""})
    place.plain("CppExtension", "noise.cpp")
    assert place.install("--gpu=8.6", "--no-package-check")["installed"]
    shown = place.run("-c", "import torch, softclip._C as noise; print(noise.lerp())")
    assert shown.stdout == "12.5\n", shown.stderr

    exported = json.loads(place.run("-m", "gridkit", "env", "--gpu=8.6", "--json").stdout)
    load = "import sys, torch.utils.cpp_extension as b; print(b.load('_C', sys.argv[1:]).lerp())"
    loaded = place.run("-c", load, place.project / "noise.cpp", **exported["variables"])
    assert loaded.stdout == "12.5\n", loaded.stderr
