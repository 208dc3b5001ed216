"""An install or a rebuild loses nothing, leaks nothing, and builds what was installed."""

import json
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from gridkit.system.python.origin import FILE
from tests.support import projects
from tests.support.projects import PYTHON_ONLY, gridkit, module, said, value_of, write

pytestmark = pytest.mark.slow

QUICK = "--no-package-check"
TOY = {"setup.py": PYTHON_ONLY, "toy.py": "V = 1"}
SWITCHES = """wanted = os.getenv("TOY_%s" % "extra".upper()) == "1"
os.environ.get("toy_token"), dict(os.environ)"""


def pack(folder, archive):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, "toy-1")


def paste(place, report):
    (fix,) = (f["fix"] for f in report["findings"] if f["severity"] == "error")
    command = ["bash", "-c", fix.rpartition("run: ")[2]]
    done = subprocess.run(command, env=place.env, cwd=place.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_secret_is_written_and_no_index_ships_in_a_wheel(place, host):
    pack(write(place.folder / "src", TOY), place.folder / "served/ours/toy/toy-1.tar.gz")
    index = f"http://me:SECRET@{host}/ours"
    words = ("toy", QUICK, "--wheel-dir=kept", "--", "--no-deps", "-i", index)
    reports = [gridkit(place, "install", *words)]
    gone = f"http://SECRET@{host}/gone.zip?token=SECRET"
    reports.append(gridkit(place, "install", gone, "--", f"--proxy=me:SECRET@{host}", status=1))
    # The installed record has the index, or a rebuild would ask PyPI for a stranger's toy.
    reports.append(gridkit(place, "rebuild", "toy"))
    mistyped = place.run("-m", "gridkit", "install", "toy", "--index-url", index)
    stored = [*place.folder.glob("cache/gridkit/logs/*"), *place.site.glob("toy-*/*")]
    texts = [path.read_text() for path in stored] + [report["printed"] for report in reports]
    assert not [text for text in [*texts, mistyped.stderr] if "SECRET" in text]

    with zipfile.ZipFile(reports[0]["wheel"]) as wheel:
        assert not [name for name in wheel.namelist() if host.encode() in wheel.read(name)]
        (place.site / "toy-1.dist-info" / FILE).write_bytes(wheel.read(f"toy-1.dist-info/{FILE}"))
    assert "it came through -i" in gridkit(place, "rebuild", "toy", status=1)["printed"]


def test_ctrl_c_cannot_leave_a_package_half_replaced(place):
    toy = write(place.folder / "toy", TOY)
    gridkit(place, "install", toy, QUICK)
    # As a terminal does, to gridkit's whole group, just as pip has moved the old files aside.
    interrupter = """import os, signal, sys
def act(event, args):
    if event == "open" and str(args[0]).endswith("site-packages/toy.py") and "w" in str(args[1]):
        open(os.environ["SENT"], "a").close()
        os.killpg(os.getpgid(os.getppid()), signal.SIGINT)
sys.addaudithook(act)
"""
    site = write(place.folder / "terminal", {"sitecustomize.py": interrupter})
    env = place.env | {"PYTHONPATH": str(site), "SENT": str(site / "sent")}
    python = ["env", "--default-signal=INT", place.folder / "env/bin/python"]
    command = [*python, "-m", "gridkit", "install", write(toy, {"toy.py": "V = 22"}), QUICK]
    subprocess.run(command, env=env, start_new_session=True, check=True)
    assert (site / "sent").exists() and value_of(place, "toy") == 22


def test_a_rebuild_takes_the_installed_commit(place):
    toy = write(place.folder / "toy", TOY)
    projects.commit(toy)
    gridkit(place, "install", f"git+{toy.as_uri()}", QUICK)
    projects.commit(write(toy, {"toy.py": "V = 22"}))
    gridkit(place, "rebuild", "toy")
    assert value_of(place, "toy") == 1

    (record,) = place.site.glob(f"*/{FILE}")
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"source": f"git+{toy.as_uri()}"})
    )
    paste(place, gridkit(place, "rebuild", "toy", status=1)["packages"][0])
    assert value_of(place, "toy") == 22


def test_a_download_that_has_changed_is_not_rebuilt_and_another_source_is_named(place, host):
    toy = write(place.folder / "toy", TOY)
    pack(toy, place.folder / "served/main.tar.gz")
    assert not gridkit(place, "install", f"http://{host}/main.tar.gz", QUICK)["findings"]
    pack(write(toy, {"toy.py": "V = 22"}), place.folder / "served/main.tar.gz")
    assert "found others there" in gridkit(place, "rebuild", "toy", status=1)["printed"]
    assert value_of(place, "toy") == 1
    warning = said(gridkit(place, "install", toy, QUICK), "warning")
    assert f"replaces toy 1, which came from http://{host}/main.tar.gz" in warning
    write(toy, {"setup.py": PYTHON_ONLY.replace("name='toy'", "name='fork'")})
    assert "toy: this overwrites its toy" in said(gridkit(place, "install", toy, QUICK), "warning")


def test_a_rebuild_keeps_the_switches_and_sees_edits_and_nothing_loses_a_module(place):
    extensions = "[CppExtension(n, [n + '.cpp']) for n in ['core'] + ['extra'] * wanted]"
    files = {
        "setup.py": projects.setup_py(extensions, SWITCHES),
        "core.cpp": module("core", "VALUE", '#include "../value.h"'),
        "extra.cpp": module("extra"),
        "../value.h": "#define VALUE 1",
    }
    toy = write(place.folder / "research/toy", files)
    gridkit(place, "install", toy, TOY_EXTRA="1", toy_token="SECRET", UNREAD="SECRET")
    (record,) = place.site.glob(f"*/{FILE}")
    assert "SECRET" not in record.read_text()

    def rebuilt():
        return gridkit(place, "rebuild", "toy")["packages"][0]

    write(toy, {"results/log.txt": "no source"})
    assert rebuilt()["status"] == "fits"
    write(toy, {"../value.h": "#define VALUE 2"})
    assert "built with toy_token set" in said(rebuilt(), "warning")
    assert (value_of(place, "core"), value_of(place, "extra")) == (2, 1)

    write(toy, {"extra.cpp": module("extra", "3")})
    refused = gridkit(place, "rebuild", "toy", status=1, TOY_EXTRA="0")["packages"][0]
    assert "has extra, and the new build has not" in said(refused, "error")
    assert value_of(place, "extra") == 1
    paste(place, refused)
    assert not list(place.site.glob("extra*"))


@pytest.mark.parametrize(
    ("missing", "words"), [("toy_ops", "its own extension toy_ops"), ("other", "would be lost")]
)
def test_what_imports_is_not_replaced_with_what_does_not(place, missing, words):
    write(place.site, {"toy.py": "V = 1"})
    unused = "import setuptools\nif False: setuptools.Extension('toy_ops', ['ops.cpp'])\n"
    toy = write(
        place.folder / "src", {"setup.py": unused + PYTHON_ONLY, "toy.py": f"import {missing}"}
    )
    report = gridkit(place, "install", toy, "--", "--no-deps", status=1)
    assert words in said(report, "error")
    shutil.rmtree(toy)
    assert value_of(place, "toy") == 1


def test_a_function_beside_the_project_keeps_its_calls(place):
    beside = "[CppExtension('toy', [os.path.join(os.getcwd(), '..', 'toy.cpp')])]"
    own = "template <class T> T lerp(T t, T a, T b) { return a + t * (b - a); }"
    source = module("toy", "lerp(0.5f, 10.f, 20.f)", own)
    toy = write(
        place.folder / "a/toy", {"setup.py": projects.setup_py(beside), "../toy.cpp": source}
    )
    gridkit(place, "install", toy)
    assert value_of(place, "toy") == 15
