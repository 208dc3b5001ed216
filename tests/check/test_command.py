"""`gridkit check` on programs that call a real compiled extension on the CPU."""

from pathlib import Path

import pytest

from tests.support.helpers import python
from tests.support.workplace import Workplace

LAYERS = """
def function(name, forward, backward):
    def forward_pass(ctx, points):
        return forward(points)

    def backward_pass(ctx, grad_out):
        return backward(grad_out)

    passes = {"forward": staticmethod(forward_pass), "backward": staticmethod(backward_pass)}
    return type(name, (torch.autograd.Function,), passes).apply


class Chamfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, xyz):
        return planted.ignores_strides(xyz)

    @staticmethod
    def backward(ctx, grad_dist):
        return planted.ignores_strides(grad_dist)


class Careful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, xyz):
        return planted.ignores_strides(xyz.contiguous())

    @staticmethod
    def backward(ctx, grad):
        return planted.ignores_strides(grad.contiguous())


def guarded(x):
    x = x.contiguous()
    planted.sound(x)
    return torch.ops.planted.flat(x)


def with_output(x):
    out = torch.empty(x.shape)
    planted.into(x.shape[0], x.shape[1], x, out)
    return out
"""
EVERYTHING = """
import layers

print("epoch 1", sys.argv[1:])
x = torch.randn(6, 5, requires_grad=True)
layers.Chamfer.apply(x).sum().backward()
layers.Careful.apply(x.T).sum().backward()
layers.function("Halved", planted.sound, lambda grad: grad)(x).square().sum().backward()
layers.function("InTorch", torch.sin, torch.cos)(x).sum().backward()
layers.function("OnlyBackward", lambda x: 2 * x, planted.misreads)(x).square().sum().backward()

class Deform(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, mode):
        ctx.save_for_backward(weight)
        return planted.ignores_strides(weight if mode == "fast" else weight.contiguous())

    @staticmethod
    def backward(ctx, grad):
        planted.asserts(*ctx.saved_tensors)
        return planted.sound(grad), None

for mode in ("safe", "fast"):
    Deform.apply(torch.nn.Parameter(torch.randn(2, 3, 2, 2)), mode).square().sum().backward()
x = x.detach()
layers.guarded(x.T)
layers.with_output(x)
planted.ignores_strides(x.T)
planted.picks(x, torch.tensor([5, 0, 5]))
for name in ("asserts", "misreads", "leaves_a_tail", "divides", "exits"):
    getattr(planted, name)(x)
planted.inner.sound(x)
planted.fails_to_launch(x)
"""


@pytest.fixture(scope="module")
def everything(check):
    return check(EVERYTHING, arguments=["--json", "-m", "x y"], layers=LAYERS)


class TestOneProgram:
    def test_each_fault_is_one_finding_and_what_is_sound_has_none(self, everything):
        assert everything.causes == {
            "layers.Chamfer": {"gradient_strides": "as_it_runs", "input_strides": "other_inputs"},
            "layers.Halved": {"backward": "as_it_runs"},
            "planted.ignores_strides": {"input_strides": "as_it_runs"},
            "planted.leaves_a_tail": {"unwritten": "as_it_runs"},
            "planted.fails_to_launch": {"call": "as_it_runs"},
            "Deform": {"input_strides": "other_inputs"},
            "planted.into": {"input_strides": "other_inputs"},
            "planted.misreads": {"dtype": "other_inputs"},
            "planted.divides": {"empty": "crashes"},
            "planted.exits": {"empty": "crashes"},
        }
        sound = {"layers.Careful", "torch.ops.planted.flat", "planted.picks", "planted.inner.sound"}
        names = {function["name"] for function in everything["functions"]}
        assert sound <= names and "layers.InTorch" not in names

    def test_what_matters_comes_first(self, everything):
        groups = list(dict.fromkeys(finding["group"] for finding in everything["findings"]))
        assert groups == ["as_it_runs", "other_inputs", "crashes", "refused"]
        assert "x must be contiguous" in everything.about("planted.asserts")["message"]
        assert "CUDA kernel failed" in everything.about("planted.exits")["message"]
        assert everything.about("planted.fails_to_launch")["code"] == "launch_failed"

    def test_the_program_gets_its_arguments_and_prints_to_standard_error(self, everything):
        assert "epoch 1 ['--json', '-m', 'x y']" in everything.printed
        assert everything["program_status"] == 0

    def test_a_finding_names_the_line_and_the_cure(self, everything):
        finding = everything.about("planted.into")
        assert finding["location"].endswith("planted.into(x.shape[0], x.shape[1], x, out)")
        assert finding["fix"].startswith("Call .contiguous() on x before ")
        assert "layers.py:" in finding["fix"]

    def test_a_saved_case_repeats_it_until_the_printed_cure_is_made(self, everything, command):
        finding = everything.about("layers.Chamfer")
        assert finding["location"].endswith("train.py:8: layers.Chamfer.apply(x).sum().backward()")
        again = command(everything.folder, finding["case"])
        assert again.returncode == 1
        assert again.stdout.split("\n")[1] == "Wrong in this program as it runs"

        source = everything.folder / "layers.py"
        text = source.read_text()
        cures = [f["fix"] for f in everything["findings"] if f["subject"] == "layers.Chamfer"]
        lines = [cure.partition("with: ")[2] for cure in cures if cure]
        for head, line in zip(("(ctx, grad_dist):\n", "(ctx, xyz):\n"), lines, strict=True):
            text = text.replace(head, f"{head}        {line}\n", 1)
        source.write_text(text)
        assert command(everything.folder, finding["case"]).returncode == 0

    def test_only_the_cases_of_findings_are_left_and_they_hold_no_variables(self, everything):
        cases = {Path(finding["case"]) for finding in everything["findings"] if finding["case"]}
        assert set(everything.folder.glob("gridkit-*/**/*")) == cases
        assert not any(b"PYTHONPATH" in case.read_bytes() for case in cases)


def test_an_endless_program_is_stopped_with_its_workers_and_saves_nothing(check):
    program = """
    import itertools, multiprocessing, os, time

    def work():
        open("worker", "w").write(str(os.getpid()))
        torch.ops.planted.flat(torch.randn(3, 4))
        time.sleep(600)

    if __name__ == "__main__":
        multiprocessing.get_context("fork").Process(target=work).start()
        try:
            for rows in itertools.count(1):
                planted.sound(torch.randn(rows % 50 + 1, 4))
        finally:
            open("checkpoint", "w")
    """
    report = check(program, "--patience", "2")
    assert report["program_status"] is None
    assert {(f["name"], f["calls"]) for f in report["functions"]} == {
        ("planted.sound", 3),
        ("torch.ops.planted.flat", 1),
    }
    assert report.causes == {"torch.ops.planted.flat": {"input_strides": "other_inputs"}}
    status = Path(f"/proc/{(report.folder / 'worker').read_text()}/status")
    assert not status.exists() or "zombie" in status.read_text()
    assert not (report.folder / "checkpoint").exists()


def test_what_cannot_be_kept_is_said_and_a_crash_of_the_program_is_a_finding(check):
    program = """
    import threading

    class Locked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, lock):
            return planted.ignores_strides(x)

    Locked.apply(torch.randn(4, 3), threading.Lock())
    planted.sound(torch.randn(1000, 1000))
    planted.divides(torch.randn(0, 3))
    """
    report = check(program, "--keep-mib", "1")
    assert "cannot pickle" in report.about("Locked")["message"]
    assert "--keep-mib" in report.about("planted.sound")["message"]
    assert report.causes == {
        "planted.divides": {"call": "as_it_runs"},
        "planted.ignores_strides": {"input_strides": "other_inputs"},
    }
    assert "Floating point exception" in report.about("planted.divides")["message"]


def test_a_module_that_runs_as_it_is_imported_and_builds_just_in_time(planted, command, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text("import job.steps")
    (tmp_path / "job/steps.py").write_text(f"""
import torch
from torch.utils.cpp_extension import _import_module_from_library as load

kernels = load("planted", {str(Path(planted.__file__).parent)!r}, True)
open("runs", "a").write("x")

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return kernels.ignores_strides(x)

Twice.apply(torch.randn(3, 4))
""")
    done = python("-m", "gridkit", "check", "--cases", "my cases", "-m", "job", cwd=tmp_path)
    assert "Begin forward, at job/steps.py:10, with: x = x.contiguous()" in done.stdout, done.stderr
    assert f"Again: gridkit check '{tmp_path}/my cases/" in done.stdout
    assert (done.returncode, (tmp_path / "runs").read_text()) == (1, "x")


@pytest.mark.slow
def test_a_function_runs_under_the_newest_torch(tmp_path, fake_driver):
    (tmp_path / "a.py").write_text(
        "import torch\nclass F(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: x + 1)\nprint(F.apply(torch.ones(1)))"
    )
    done = Workplace(tmp_path, fake_driver).run("-m", "gridkit", "check", "a.py")
    assert (done.returncode, done.stdout.startswith("tensor([2.])")) == (0, True), done.stderr


@pytest.mark.parametrize(("program", "status"), [("print(1)", 0), ("import absent", 1)])
def test_a_program_without_an_extension_is_told_so(tmp_path, program, status):
    (tmp_path / "a.py").write_text(program)
    done = python("-m", "gridkit", "check", "python", "a.py", cwd=tmp_path)
    assert "called no compiled extension" in done.stdout
    assert done.returncode == status


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "expected a Python program, found none"),
        (["absent.py"], "found no such file"),
        (["text.case"], "expected a case of format 1"),
        (["--patience", "-1", "text.case"], "number of 0 or more"),
        (["--cases", "text.case", "text.case"], "expected a folder"),
    ],
)
def test_wrong_use(tmp_path, words, said):
    (tmp_path / "text.case").write_text("words")
    done = python("-m", "gridkit", "check", *words, cwd=tmp_path)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
