"""Each repair's example: the real compiler rejects it, and accepts it once it is repaired."""

import re
import shutil
from pathlib import Path

import pytest

from gridkit.extensions.hook import architectures, gpu_questions
from gridkit.extensions.install import requirements
from gridkit.extensions.repairs import log
from gridkit.extensions.repairs.environment import variables_for_any_project
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.repairing import RULES, SourceRepairs
from gridkit.extensions.repairs.source import Tree
from tests.extensions.repairs.compiling import complaints, real_setup
from tests.support.helpers import ROOT

EXAMPLES = sorted((Path(__file__).parent / "examples").iterdir())
NAMES = {rule.name for rule in RULES}
# An example comes first if another's headers would hide its fault, or if its error is fatal.
FIRST = ("missing_include", "thc_headers", "moved_header")


def group_of(example):
    """Headers take most of a compiler's time, so the examples of a group share one compile."""
    if example.suffix == ".cu":
        return "cuda.cu"
    uses_torch = re.search(r"#include <(ATen|c10|torch|TH)", example.read_text())
    return "torch.cpp" if uses_torch else "language.cpp"


def write_unit(unit, names):
    ordered = sorted(names, key=lambda name: (not name.startswith(FIRST), name))
    unit.write_text("".join(f'#include "{name}"\n' for name in ordered))


def copy_group(folder, group, examples):
    folder.mkdir()
    for example in examples:
        shutil.copy(example, folder)
    write_unit(folder / group, [example.name for example in examples])
    return folder / group


def accepted_as_they_are(unit, names):
    """A missing header ends a compile, so the examples without an error are tried again."""
    while names:
        write_unit(unit, names)
        errors = log.errors(complaints(unit), Tree(unit.parent, unit.parent))
        rejected = names & {error.source.path.name for error in errors}
        if not rejected:
            break
        names = names - rejected
    return names


def table():
    """For each name in the manual, whether it edits and whether `gridkit env` carries it."""
    manual = (ROOT / "docs/repairs.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|.*\| (\w+) \| (\w+) \|$", manual, re.M)
    return {name: (edits == "yes", carried == "yes") for name, edits, carried in rows}


def test_each_repair_has_an_example():
    assert sorted(example.stem for example in EXAMPLES) == sorted(NAMES)


def test_the_manual_lists_each_repair():
    others = (architectures.REPAIR, gpu_questions.REPAIR, requirements.repair([]))
    assert set(table()) == NAMES | {repair.name for repair in others} | {
        "cxx_standard",
        "header_library",
        "submodule",
    }


@pytest.mark.slow
@pytest.mark.parametrize("group", sorted(set(map(group_of, EXAMPLES))))
def test_examples_compile_only_once_repaired(tmp_path, group):
    examples = [example for example in EXAMPLES if group_of(example) == group]
    untouched = copy_group(tmp_path / "untouched", group, examples)
    assert accepted_as_they_are(untouched, {example.name for example in examples}) == set()

    unit, overlay = copy_group(tmp_path / "project", group, examples), tmp_path / "overlay"
    mender = SourceRepairs(unit.parent, overlay, Installed.of(real_setup()))
    repairs = mender.before_compiling()
    while output := complaints(unit, f"-I{overlay}"):
        more = mender.after_failure(output)
        assert more, output
        repairs += more
    for example in examples:
        own = [r for r in repairs if r.name == example.stem and example.name in r.files]
        assert own, example.name
        assert {repair.edited for repair in own} == {table()[example.stem][0]}


@pytest.mark.slow
@pytest.mark.parametrize("group", ["cuda.cu", "torch.cpp"])
def test_gridkit_env_carries_those_that_the_manual_says(tmp_path, group):
    carried = [example for example in EXAMPLES if table()[example.stem][1]]
    examples = [example for example in carried if group_of(example) == group]
    assert examples
    unit = copy_group(tmp_path / "project", group, examples)
    env = real_setup().variables | {"XDG_CACHE_HOME": str(tmp_path / "my cache")}
    assert complaints(unit, **variables_for_any_project(real_setup(), env, create=True)) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("a.cu", "texture<float, 2> image;", "texture references"),
        ("a.cu", "__global__ void f(int* x) { *x = __shfl_down(*x, 1); }", "without _sync"),
        ("a.cpp", "void f() { THCudaTensor* input; }", "TH's tensors"),
        ("a.cpp", "void f() { cusparseScsrmm(); }", "cuSPARSE calls"),
        ("a.cpp", "void f() { at::symeig(); }", "other arguments and results"),
        ("a.cpp", "void f() { at::cudnn_convolution_backward_weight(); }", "convolution"),
        ("a.cpp", "void f() { at::cuda::CUDA_tensor_apply3(); }", "CUDA_tensor_apply"),
    ],
)
def test_what_has_no_safe_repair_is_explained_and_left_alone(tmp_path, name, code, words):
    (tmp_path / name).write_text(f"#include <c10/macros/Macros.h>\n{code}\n")
    mender = SourceRepairs(tmp_path, tmp_path / "overlay", Installed.of(real_setup()))
    output = complaints(tmp_path / name)
    assert mender.before_compiling() + mender.after_failure(output) == []
    (finding,) = mender.obstacles(output)
    assert (finding.is_error, finding.subject) == (True, name)
    assert words in finding.message
