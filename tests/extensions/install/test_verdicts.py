"""What `gridkit install` says of a project is true."""

import pytest

from gridkit.cli import main
from tests.support import projects
from tests.support.projects import gridkit, kernel, module, said, setup_py, write

FORGIVING = """class BuildExtension(BuildExtension):
    def build_extensions(self):
        try:
            super().build_extensions()
        except Exception:
            self.extensions = []
"""
WRAPPER = "from . import _C\nfrom .gone import helper\ndef op(): pass"


@pytest.mark.slow
@pytest.mark.parametrize("data", [["*.cu"], []])
def test_cu_files_may_be_data_or_wait_for_a_switch(place, data):
    more = f"packages=['toy'], package_data={{'toy': {data}}},"
    extensions = "[CUDAExtension('c', ['toy/k.cu'])] if os.getenv('AHEAD') == 'TRUE' else []"
    script = setup_py(extensions, more=more)
    toy = write(place.folder / "src", {"setup.py": script, "toy/__init__.py": "", "toy/k.cu": ""})
    assert "reads AHEAD=TRUE" in said(gridkit(place, "install", toy, AHEAD="1"), "warning")
    assert (place.site / "toy/k.cu").exists() == bool(data)


@pytest.mark.slow
def test_a_download_that_fails_is_named(place, host):
    write(place.folder, {"served/cut.tar.gz": "no archive"})
    for name, words in (("cut", "damaged"), ("gone", "no such file")):
        report = gridkit(place, "install", f"http://{host}/{name}.tar.gz", status=1)
        assert words in said(report, "error")


@pytest.mark.slow
def test_an_error_that_setup_py_swallows_is_repaired_or_named(place):
    script = setup_py("[CUDAExtension('toy', ['k.cu'])]", FORGIVING)
    toy = write(place.folder / "src", {"setup.py": script, "k.cu": kernel("toy", "*x = mistake;")})
    error = said(gridkit(place, "install", toy, status=1), "error")
    assert "mistake" in error and "GPU" not in error and "--allow-partial" in error
    assert "mistake" in said(gridkit(place, "install", toy, "--allow-partial"), "warning")
    report = gridkit(place, "install", write(toy, {"k.cu": kernel("toy", "*x = FLT_MAX;")}))
    assert [repair["name"] for repair in report["repairs"]] == ["missing_include"]
    assert list(place.site.glob("toy.*.so"))


@pytest.mark.slow
def test_inner_modules_are_checked_and_scripts_are_not_run(place):
    script = setup_py("[CppExtension('toy._C', ['c.cpp'])]", more="packages=['toy'],")
    ran = place.folder / "ran"
    files = {
        "setup.py": script,
        "c.cpp": module("_C"),
        "toy/__init__.py": "",
        "toy/ops.py": WRAPPER,
        "toy/old.py": "from torch._six import string_classes",
        "toy/train.py": f"from . import _C\ndef main(): open({str(ran)!r}, 'w')\nmain()",
    }
    toy = projects.write(place.folder / "src", files)
    error = said(gridkit(place, "install", toy, "--", "--no-deps", status=1), "error")
    assert "toy.ops: " in error and "toy.gone" in error
    report = gridkit(place, "install", write(toy, {"toy/gone.py": "helper = 1"}))
    assert "toy.old: cannot be imported with this torch" in said(report, "warning")
    assert not ran.exists()


@pytest.mark.parametrize(
    "words",
    [
        ["requirements.txt"],
        ["Pipfile"],
        ["environment.yml"],
        ["absent.tar.gz"],
        ["libs/absent"],
        ["setup.py"],
        ["toy", "--", "-r", "requirements.txt"],
    ],
)
def test_the_index_is_never_asked_for_a_files_name(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write(tmp_path, {"requirements.txt": "numpy", "Pipfile": ""}))
    assert main(["install", "--dry-run", *words]) == 2
    assert "expected" in capsys.readouterr().err
