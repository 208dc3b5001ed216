"""The record of where a wheel came from."""

import base64
import csv
import hashlib
import json
import zipfile
from types import SimpleNamespace

import pytest

from gridkit.extensions.order import Order
from gridkit.extensions.origin import stamp
from gridkit.toolchain.arch import parse_list
from gridkit.toolchain.origin import FILE, Origin
from gridkit.toolchain.releases import Version
from gridkit.toolchain.torch_build import TorchBuild

INFO = "my_op-1.2+cu130.dist-info"
COMMIT = "0123456789" * 4
SETUP = SimpleNamespace(
    python=SimpleNamespace(torch=TorchBuild("2.14.1+cu130", Version(13, 0))),
    plan=SimpleNamespace(targets=parse_list("8.6+PTX", "a test").targets),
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


def stamped(wheel, target, *arguments, log=None):
    stamp(wheel, Order(target, arguments), SETUP, log)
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
    (tmp_path / "log").write_text(f"  Resolved https://****@h.invalid/a.git to commit {COMMIT}\n")
    origin = stamped(wheel, target, log=tmp_path / "log")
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


def test_a_ready_made_wheel_is_left_alone(wheel):
    before = wheel.read_bytes()
    stamp(wheel, Order(str(wheel)), SETUP)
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
