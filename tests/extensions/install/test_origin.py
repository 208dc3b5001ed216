"""The record of where a wheel came from."""

import base64
import csv
import hashlib
import json
import zipfile
from types import SimpleNamespace

import pytest

from gridkit.extensions.install import switches, wheels
from gridkit.extensions.install.building import Built
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.source_note import describe, for_sharing
from gridkit.system.machine.arch import parse_list
from gridkit.system.machine.releases import Version
from gridkit.system.python.origin import FILE, Origin
from gridkit.system.python.torch_build import TorchBuild
from tests.support.helpers import ROOT

INFO = "my_op-1.2+cu130.dist-info"
COMMIT = "0123456789" * 4
SETUP = SimpleNamespace(
    python=SimpleNamespace(torch=TorchBuild("2.14.1+cu130", Version(13, 0))),
    targets=parse_list("8.6+PTX", "a test").targets,
)


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "my_op-1.2+cu130-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        program = zipfile.ZipInfo("my_op/tool")
        program.external_attr = 0o100755 << 16
        archive.writestr(program, "#!/bin/sh")
        archive.writestr("my_op/vendored-1.dist-info/RECORD", "")
        archive.writestr(f"{INFO}/RECORD", f"{INFO}/RECORD,,")
    return path


def stamped(wheel, target, *arguments):
    commit = COMMIT * ("git+" in target)
    origin = describe(Built(wheel, commit=commit), Order(target, arguments), SETUP)
    wheels.put(wheel, origin, wheel.parent)
    with zipfile.ZipFile(wheel) as archive:
        return Origin.loads(archive.read(f"{INFO}/{FILE}").decode())


def test_the_wheel_stays_sound(wheel):
    origin = stamped(wheel, "my-op")
    assert (origin.torch, origin.cuda, origin.arch_list) == ("2.14.1+cu130", "13.0", "8.6+PTX")
    with zipfile.ZipFile(wheel) as archive:
        assert archive.testzip() is None
        assert archive.read("my_op/tool") == b"#!/bin/sh"
        assert archive.getinfo("my_op/tool").external_attr >> 16 == 0o100755
        content = archive.read(f"{INFO}/{FILE}")
        rows = list(csv.reader(archive.read(f"{INFO}/RECORD").decode().splitlines()))
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    assert rows == [
        [f"{INFO}/{FILE}", f"sha256={digest}", str(len(content))],
        [f"{INFO}/RECORD", "", ""],
    ]


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("my op/setup.py", "{here}/my op"),
        ("op.tar.gz", "{here}/op.tar.gz"),
        ("My_Op[b,a]>=1; python_version>'3'", "My_Op[a,b]==1.2"),
        (
            "https://me:se@cret@h.invalid/a.zip?ref=v1&token=secret",
            "https://h.invalid/a.zip?ref=v1",
        ),
        ("git+https://secret@h.invalid/a.git", "git+https://h.invalid/a.git@{commit}"),
        (
            "my-op @ git+ssh://git@h.invalid/a@fix/it#subdirectory=ops",
            "my-op @ git+ssh://git@h.invalid/a@{commit}#subdirectory=ops",
        ),
    ],
)
def test_the_source_holds_anywhere_and_has_no_secret(wheel, tmp_path, target, source):
    (tmp_path / "my op").mkdir()
    (tmp_path / "my op/setup.py").touch()
    (tmp_path / "op.tar.gz").touch()
    origin = stamped(wheel, target)
    assert origin.source == source.format(here=tmp_path, commit=COMMIT)
    assert origin.redacted == ("secret" in target)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("-f wheels --no-deps", "-f {here}/wheels --no-deps"),
        ("-cpins.txt --find=a/../b", "-c{here}/pins.txt --find={here}/b"),
        ("--pre numpy --no-binary :all:", "--pre numpy --no-binary :all:"),
        ("-i https://secret@h.invalid/simple", "-i https://h.invalid/simple"),
        ("--index-url=https://me:secret@h.invalid", "--index-url=https://h.invalid"),
        ("--proxy me:secret@h.invalid:1", "--proxy h.invalid:1"),
        ("--proxy=me:secret@h.invalid:1", "--proxy=h.invalid:1"),
    ],
)
def test_so_do_the_arguments(wheel, tmp_path, given, kept):
    origin = stamped(wheel, "my-op", *given.split())
    assert " ".join(origin.pip_arguments) == kept.format(here=tmp_path)
    assert origin.redacted == ("secret" in given)
    shared = for_sharing(origin)
    assert shared.pip_arguments == (() if "h.invalid" in given else origin.pip_arguments)
    assert bool(shared.withheld) == ("h.invalid" in given)


def test_which_switches_are_recorded(wheel):
    script = """os.environ["A_NAMED"], [k for k in os.environ if k.startswith("APEX_")], 'MAX_JOBS'
        set(X $ENV{A_FOLDER}) "A_CUDA_ARCHS" """
    env = dict.fromkeys(["A_NAMED", "APEX_ALL", "MAX_JOBS", "A_CUDA_ARCHS", "UNREAD"], "1")
    env |= {"A_FOLDER": "/opt/a", "HF_TOKEN": "abc", "A_ID": "0a" * 16, "A_URL": "ftp://a:b@c"}
    found = switches.find(env, ["HF_TOKEN", "A_ID", "A_URL", "UNSET"], script)
    origin = describe(Built(wheel, switches=found), Order("my-op"), SETUP)
    assert origin.switches == {"A_NAMED": "1", "APEX_ALL": "1", "A_FOLDER": "/opt/a"}
    assert origin.withheld == ("A_ID", "A_URL", "HF_TOKEN")
    assert for_sharing(origin).switches == {"A_NAMED": "1", "APEX_ALL": "1"}


def test_the_record_of_a_release_is_read_whole():
    text = (ROOT / "tests/stored/faea94f" / FILE).read_text()
    assert json.loads(Origin.loads(text).dumps()).items() >= json.loads(text).items()


def test_a_ready_made_wheel_is_left_alone(wheel):
    before = wheel.read_bytes()
    wheels.put(wheel, None, wheel.parent)
    assert wheel.read_bytes() == before
    first = stamped(wheel, "https://h.invalid/a.zip")
    assert stamped(wheel, "my-op", "--find-links=.") == first


@pytest.mark.parametrize(
    "change", [{"schema": 2}, {"source": None}, {"pip_arguments": [1]}, {"repair": "no"}]
)
def test_a_record_of_another_form_is_refused(change):
    stored = json.loads(Origin("/src").dumps())
    assert Origin.loads(json.dumps(stored | {"later": 1})) == Origin("/src")
    with pytest.raises(ValueError, match=next(iter(change))):
        Origin.loads(json.dumps(stored | change))
