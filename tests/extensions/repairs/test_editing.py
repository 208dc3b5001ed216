"""What an edit may touch. Here torch is a few empty headers, and the errors are given."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from gridkit.extensions.install import sources
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.repairing import SourceRepairs

OLD, NEW = "void f() { AT_CHECK(true); }\n", "void f() { TORCH_CHECK(true); }\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode("latin-1"))


class Project:
    def __init__(self, folder):
        self.folder, self.original = folder, folder / "my research/ops"
        write(folder / "torch/include", {"ATen/ATen.h": "\n", "c10/util/Exception.h": "\n"})

    def start(self, files):
        write(self.original, files)
        self.copy = sources.private_copy(self.original, self.folder / "scratch")
        torch = SimpleNamespace(torch_folder=self.folder / "torch")
        setup = SimpleNamespace(python=torch, cuda_homes=[])
        self.mender = SourceRepairs(self.copy, self.folder / "overlay", Installed.of(setup))
        return self.mender.before_compiling()

    def fail(self, line, message):
        return self.mender.after_failure(f"{self.copy}/a.cpp:{line}:1: error: {message}\n")

    def read(self, name="a.cpp"):
        return (self.copy / name).read_bytes().decode("latin-1")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "// AT_CHECK(x)\n",
        "// continued \\\nAT_CHECK(x)\n",
        "/* it's\nAT_CHECK(x) */\n",
        'auto s = "\\" AT_CHECK(x) //";\n',
        'auto s = R"--(\n)" AT_CHECK(x))--";\n',
        'auto s = u8R"(\nAT_CHECK(x)\n)";\n',
        "char quote = '\"'; int MY_AT_CHECK, AT_CHECKED;\n",
        "#ifdef AT_CHECK\n#undef AT_CHECK\n#endif\n",
        '#include "AT_CHECK.h"\n',
        "#if TORCH_VERSION_MAJOR < 1\nAT_CHECK(x);\n#endif\n",
    ],
)
def test_only_code_that_uses_the_old_name_is_edited(project, text):
    (repair,) = project.start({"a.cpp": text + OLD})
    assert (repair.name, repair.files, repair.edited) == ("at_check", ("a.cpp",), True)
    assert project.read() == text + NEW


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "-i"]], ids=["git", "patch"])
@pytest.mark.parametrize(
    ("start", "newline", "end"),
    [
        ("", "\r\n", "\r\n"),
        ("// Andr\xe9 \x85\x0c\n", "\n", "\n"),
        ("\xef\xbb\xbf", "\r\n", ""),
    ],
    ids=["crlf", "latin-1", "bom"],
)
def test_edits_and_their_patch_keep_every_other_byte(project, tool, start, newline, end):
    def text(*lines):
        return start + newline.join(lines) + end

    name, use = "src/old code.cpp", "int n = THCCeilDiv(5, 2);"
    project.start({name: text("#include <vector>", use, OLD.strip())})
    rest = ("#include <vector>", use, NEW.strip())
    assert project.read(name) == text("#include <gridkit_compat/thc_math.h>", *rest)

    (project.folder / "repairs.patch").write_bytes(project.mender.patch())
    subprocess.run([*tool, project.folder / "repairs.patch"], cwd=project.original, check=True)
    patched = (project.original / name).read_bytes().decode("latin-1")
    assert patched == text('#include "../gridkit_compat/thc_math.h"', *rest)
    assert "THCCeilDiv" in (project.original / "gridkit_compat/thc_math.h").read_text()


@pytest.mark.parametrize(
    "files",
    [
        {"a.cpp": "#define AT_CHECK(x) assert(x)\n" + OLD},
        {"a.cpp": '#include "own.h"\n' + OLD, "inc/own.h": "#define AT_CHECK(x) assert(x)\n"},
        {"a.cpp": OLD, "setup.py": "flags = ['-DAT_CHECK=assert']"},
        {"a.cpp": "#include <glog/logging.h>\nvoid f() { CHECK_EQ(1, 1); }\n"},
        {"a.cpp": "int THCCeilDiv(int a, int b) { return 0; }\nint n = THCCeilDiv(1, 2);\n"},
        {"a.cpp": "#include <THC/THC.h>\n", "vendor/THC/THC.h": ""},
    ],
)
def test_what_the_project_supplies_itself_is_not_repaired(project, files):
    assert project.start(files) == []
    assert (project.read(), project.mender.patch()) == (files["a.cpp"], b"")


def test_an_error_in_the_use_of_the_projects_own_macro_is_not_repaired(project):
    project.start({"a.cpp": '#include "own.h"\n' + OLD, "own.h": "#define AT_CHECK(x, y)\n"})
    assert project.fail(2, 'macro "AT_CHECK" requires 2 arguments, but only 1 given') == []


def test_the_projects_own_is_variable_is_not_made_true(project):
    own = "struct Node { bool is_variable() const { return false; } };\n"
    project.start({"a.cpp": own + "bool both = node.is_variable() && x.is_variable();\n"})
    assert project.fail(2, "'class at::Tensor' has no member named 'is_variable'") == []


def test_a_macro_that_ends_in_an_if_gets_no_semicolon(project):
    text = """#define CHECK_CUDA(x) AT_ASSERTM(x.is_cuda(), #x)
#define CHECK_INPUT(x) \\
  CHECK_SHAPE(x); CHECK_CUDA(x)
#define CHECK_BOUNDS(i) if (i < size)
void f() {
  CHECK_INPUT(x)%s
  CHECK_BOUNDS(i)
    out[i] = 0;
}
"""
    project.start({"a.cpp": text % ""})
    project.fail(7, "expected ';' before 'if'")
    assert project.read() == text % ";"


def test_a_temporary_object_keeps_its_template_arguments(project):
    text = "template <class T> struct Box {\n  void f() {\n    Box<int>(1.5) oops;\n  }\n};\n"
    project.start({"a.cpp": text})
    assert project.fail(3, "expected ';' before 'oops'") == []


def test_renaming_spares_the_names_of_files_members_and_namespaces(project):
    text = '#include "lerp.cuh"\nfloat x = %s(a, b, t) + v.lerp(b) + glm::lerp(a, b, t);\n'
    project.start({"a.cpp": text % "lerp", "lerp.cuh": "float lerp(float a) { return a; }\n"})
    project.fail(2, "call of overloaded 'lerp(float)' is ambiguous")
    assert project.read() == text % "own_lerp"
    assert project.read("lerp.cuh") == "float own_lerp(float a) { return a; }\n"


def test_a_name_that_a_macro_may_export_is_not_renamed(project):
    project.start({"a.cpp": "float lerp(float a) { return a; }\nvoid bind() { EXPORT(lerp); }\n"})
    assert project.fail(1, "'float lerp(float)' conflicts with a previous declaration") == []


def test_a_throw_is_not_taken_for_a_list_of_exceptions(project):
    text = "void f(int code) %s { if (bad(code)) throw(code); }\n"
    project.start({"a.cpp": text % "throw(int)"})
    project.fail(1, "ISO C++17 does not allow dynamic exception specifications")
    assert project.read() == text % "noexcept(false)"


def test_a_keyword_that_a_macro_may_export_is_not_renamed(project):
    text = "int %s;\nvoid bind() { FIELD(Rule, concept); }\n"
    project.start({"a.cpp": text % "concept"})
    project.fail(1, "expected unqualified-id before 'concept'")
    assert project.read() == text % "own_concept"


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("value + __long", "value - __long"),
        ("return __longlong_as_double(seen)", "return *address"),
        ("(value + ", "(fabs(value) + "),
    ],
)
def test_an_atomic_add_that_does_something_else_is_refused(project, usual, other):
    example = Path(__file__).parent / "examples/own_atomic_add.cu"
    project.start({"a.cpp": example.read_text().replace(usual, other)})
    message = "function 'atomicAdd(double *, double)' has already been defined"
    assert project.fail(1, message) == []
    (finding,) = project.mender.obstacles(f"{project.copy}/a.cpp(1): error: {message}")
    assert "may give other results" in finding.message


def test_pinv_is_not_given_another_tolerance(project):
    project.start({"a.cpp": "auto y = torch::linalg::pinv(x);\n"})
    assert project.fail(1, "'torch::linalg' has not been declared") == []


def test_an_error_that_a_repair_does_not_cure_ends_the_attempts(project):
    project.start({"a.cpp": "float x = FLT_MAX;\n"})
    error = (1, "'FLT_MAX' was not declared in this scope")
    assert [repair.name for repair in project.fail(*error)] == ["missing_include"]
    assert project.fail(*error) == []


def test_nothing_is_written_through_a_link(project):
    research = project.original.parent
    write(research, {"common/beside.h": OLD, "file.h": OLD, "folder/deep.h": OLD, "ops/own.h": OLD})
    links = {"file.h": "../file.h", "folder": "../folder", "alias.h": "own.h"}
    for name, target in links.items():
        (project.original / name).symlink_to(target)
    headers = ["../common/beside.h", "file.h", "folder/deep.h", "alias.h"]
    project.start({"a.cpp": "".join(f'#include "{name}"\n' for name in headers)})
    assert [project.read(name) for name in headers] == [NEW] * len(headers)
    assert [(project.original / name).read_text() for name in headers] == [OLD] * len(headers)
    assert all((project.original / name).is_symlink() for name in links)


def test_a_patch_that_reaches_above_the_project_says_where_it_applies(project):
    project.start({"a.cpp": '#include "../common.h"\n' + OLD, "../common.h": OLD})
    patch, research = project.mender.patch(), project.original.parent
    assert patch.startswith(b"Apply this in ..\n")
    subprocess.run(["git", "apply"], input=patch, cwd=research, check=True)
    assert (research / "common.h").read_text() == NEW
    assert (project.original / "a.cpp").read_text().endswith(NEW)
