"""`gridkit rebuild NAME`, and the options of `gridkit install` that keep an extension working."""

import json
import shlex
import shutil
import subprocess

import pytest

from gridkit.base.findings import FindingError, UsageError
from gridkit.cli import main
from gridkit.extensions.install import rebuilding
from gridkit.system.binary import fatbin
from gridkit.system.machine.arch import Arch
from gridkit.system.python import installed
from gridkit.system.python.origin import FILE, Origin
from tests.support.samples import assert_sample
from tests.support.workplace import Workplace

SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
setup(name="My.Op", version="1", ext_modules=[CUDAExtension("fast_op", ["op.cu"])],
      cmdclass={"build_ext": BuildExtension})
"""
SOURCE = """#include <Python.h>
__global__ void fill(int* x) { *x = 1; }
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast_op"};
PyMODINIT_FUNC PyInit_fast_op() { return PyModule_Create(&module); }
"""


def put(site, name, *files, record=None, url=None, requires=()):
    """The metadata of an installed package."""
    info = site / f"{name}-1.dist-info"
    info.mkdir()
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}")
    (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    if record:
        (info / FILE).write_text(record)
    if url:
        (info / "direct_url.json").write_text(json.dumps(url))
    return installed.Package(info)


@pytest.fixture
def packages(tmp_path):
    record = Origin("/src").dumps()
    put(tmp_path, "My_Op", "fast_op.abi3.so", "lab/a/_C.so", record=record, requires=["Other>=1"])
    put(tmp_path, "other", "lab/b/_C.so", record=record)
    put(tmp_path, "gridkit_torch", "_gridkit_native/portable.so")
    return installed.packages([tmp_path])


@pytest.mark.parametrize("name", ["my-op", "MY.OP", "my_op", "fast_op", "lab.a", "lab.a._C"])
def test_a_name_as_people_type_it(packages, name):
    assert rebuilding.named([name, "My_Op"], packages) == [packages["my-op"]]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("fast", "Choose from: my-op, other."),
        ("", "Choose from: my-op, other."),
        ("./my op", "gridkit install './my op'"),
        ("lab", "several packages"),
        ("gridkit", "without a name"),
        ("_gridkit_native", "without a name"),
    ],
)
def test_a_wrong_name(packages, name, words):
    with pytest.raises(UsageError) as raised:
        rebuilding.named(["other", name], packages)
    assert words in str(raised.value)


def test_what_is_required_is_built_first(packages):
    ordered = rebuilding.in_order([packages["my-op"], packages["other"]])
    assert [package.name for package in ordered] == ["other", "my-op"]


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ({"url": "file:///my%20op", "dir_info": {}}, "/my op"),
        ({"url": "https://h.invalid/a.zip", "archive_info": {}}, "https://h.invalid/a.zip"),
        (
            {
                "url": "https://h.invalid/a",
                "vcs_info": {"vcs": "git", "commit_id": "c0ffee"},
                "subdirectory": "ops",
            },
            "git+https://h.invalid/a@c0ffee#subdirectory=ops",
        ),
    ],
)
def test_without_a_record_pips_note_tells_the_source(tmp_path, url, source):
    assert rebuilding.origin_of(put(tmp_path, "op", url=url)).source == source


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({}, "gridkit install <its source>"),
        ({"url": ["damaged"]}, "gridkit install <its source>"),
        ({"url": {"url": "file:///op-1-py3-none-any.whl"}}, "gridkit install <its source>"),
        ({"url": {"url": "file:///my%20op", "dir_info": {"editable": True}}}, "--editable"),
        ({"record": "{"}, "damaged"),
        (
            {"record": Origin("/gone", ("--no-deps",), repair=False).dumps()},
            "install . --gpu=8.6,9.0 --no-repair -- --no-deps",
        ),
    ],
)
def test_without_a_source_it_says_what_to_do(tmp_path, metadata, words):
    package = put(tmp_path, "op", **metadata)
    with pytest.raises(FindingError) as raised:
        rebuilding.order_for(package, rebuilding.origin_of(package), [Arch(8, 6), Arch(9, 0)])
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "command",
    [
        "install op --wheel-dir file",
        "install op --wheel-dir file/below",
        "install op --wheel-dir file/below --dry-run",
        "install op --wheel-dir ''",
        "rebuild --wheel-dir wheels",
        "rebuild op --all",
    ],
)
def test_wrong_usage_is_refused_before_anything_is_done(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "file").touch()
    assert main(shlex.split(command)) == 2
    assert ("--wheel-dir" if "--wheel-dir" in command else "--all") in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
def test_the_life_of_an_extension(tmp_path, fake_driver):
    place, project = Workplace(tmp_path, fake_driver), tmp_path / "it's my op"
    project.mkdir()
    (project / "setup.py").write_text(SETUP)
    (project / "op.cu").write_text(SOURCE)

    def gridkit(*words, status=0):
        result = place.run("-m", "gridkit", words[0], "--json", *words[1:])
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def statuses(report):
        return {package["name"]: package["status"] for package in report["packages"]}

    report = gridkit("install", project.name, "--gpu=8.6", "--wheel-dir=kept/wheels")
    (wheel,) = tmp_path.glob("kept/wheels/*.whl")
    assert (report["wheel"], report["patch"], report["repairs"]) == (str(wheel), None, [])
    (binary,) = place.site.glob("fast_op*.so")

    # The record leaves with the package, and comes with the kept wheel.
    assert place.run("-m", "pip", "uninstall", "-y", "my-op").returncode == 0
    assert not list(place.site.rglob(FILE))
    assert place.run("-m", "pip", "install", "--no-index", wheel).returncode == 0
    assert statuses(gridkit("rebuild", "fast_op", "--gpu=8.9")) == {"my-op": "fits"}

    findings = gridkit("doctor", "fast_op", "--gpu=9.0")["findings"]
    (fix,) = (finding["fix"] for finding in findings if finding["code"] == "arch_missing")
    shell = ["bash", "-c", fix.partition(": ")[2]]
    pasted = subprocess.run(shell, env=place.env, cwd=wheel.parent, capture_output=True, text=True)
    assert pasted.returncode == 0, pasted.stdout + pasted.stderr
    assert_sample("rebuilding.md", "extensions", pasted.stdout)
    assert fatbin.read(binary).to_json() == {"cubins": ["9.0"], "ptx": ["9.0"]}

    # Another torch calls for a rebuild. It fails, and neither that nor a lost source stops --all.
    (record,) = place.site.glob(f"*/{FILE}")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"torch": "2.5.0"}))
    (project / "op.cu").write_text("this is no C++")
    put(place.site, "lost", record=Origin(str(tmp_path / "gone")).dumps())
    before = binary.read_bytes()
    report = gridkit("rebuild", "--all", "--gpu=9.0", status=1)
    assert statuses(report) == {"my-op": "failed", "lost": "failed"}
    codes = [package["findings"][-1]["code"] for package in report["packages"]]
    assert codes == ["source_or_headers", "not_installed"]
    assert binary.read_bytes() == before

    # Without a record, the doctor's fix has the source that pip noted.
    record.unlink()
    record.with_name("direct_url.json").write_text(json.dumps({"url": project.as_uri()}))

    def fix_for_ampere():
        return gridkit("doctor", "my-op", "--gpu=8.0", status=1)["findings"][0]["fix"]

    assert shlex.split(fix_for_ampere())[-4:] == ["install", str(project), "--gpu", "8.0"]
    shutil.rmtree(project)
    assert "install <its source>" in fix_for_ampere()
