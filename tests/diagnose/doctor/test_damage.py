import contextlib
import io
import os
import struct
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridkit.base import archives
from gridkit.base.findings import FindingError
from gridkit.diagnose.doctor import binaries, wheels
from gridkit.diagnose.doctor.search import Candidate
from gridkit.system.binary import elf, fatbin
from tests.support.helpers import python

CAPPED = """import resource, sys, gridkit.cli
resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
sys.exit(gridkit.cli.main(sys.argv[1:]))"""


@pytest.fixture(scope="module")
def sound(workshop):
    return workshop.library(workshop.folder / "sound.so", archs=["8.0+PTX"])


def device_code(path):
    with elf.opened(path) as file:
        return file.span(".nv_fatbin")


def patched(data, at, layout, *values):
    return data[:at] + struct.pack(layout, *values) + data[at + struct.calcsize(layout) :]


def test_damaged_files_are_named_and_the_sound_one_is_still_judged(sound, tmp_path):
    whole, (start, _) = sound.read_bytes(), device_code(sound)
    start = whole.index(b"\x50\xed\x55\xba\x01\x00\x10\x00", start)
    while struct.unpack_from("<Q", whole, start + 8)[0] == 0:
        start += 16
    files = {
        "empty.so": b"",
        "text.so": b"<html>Not found</html>",
        "cut.so": whole[: len(whole) // 2],
        "no_step.so": patched(whole, 58, "<HH", 0, 0xFFFF),
        "vast_container.so": patched(whole, start + 8, "<Q", 2**63),
        "endless_entry.so": patched(whole, start + 20, "<IQ", 0, 0),
        "not_a_zip.whl": b"PK\3\4" * 9,
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe.so")
    with zipfile.ZipFile(tmp_path / "hostile.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("../../escape.so", whole)
        wheel.writestr("sound.so", whole)
        with wheel.open("bomb.so", "w") as bomb:
            for _ in range(200):
                bomb.write(bytes(1 << 20))
    result = python("-c", CAPPED, "doctor", tmp_path, "--gpu=7.5")
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.count("error [unreadable]") == len(files) + 3
    assert f"error [arch_missing] {tmp_path}/hostile.whl/sound.so" in result.stdout


@pytest.mark.parametrize(("limit", "value"), [("_MOST_MEMBERS", 99), ("_LARGEST_INDEX", 4000)])
def test_a_wheel_with_too_large_an_index_is_refused(tmp_path, monkeypatch, limit, value):
    archive = tmp_path / "many.whl"
    with zipfile.ZipFile(archive, "w") as wheel:
        for number in range(100):
            wheel.writestr(f"{number}.py", "")
    assert list(wheels.unpack(archive, tmp_path)) == []
    monkeypatch.setattr(archives, limit, value)
    (finding,) = wheels.unpack(archive, tmp_path)
    assert "its index is too large" in finding.message


@settings(max_examples=300)
@given(data=st.data())
def test_any_change_to_the_headers_is_read_or_is_unreadable(sound, tmp_path, data):
    whole, (start, _) = bytearray(sound.read_bytes()), device_code(sound)
    places = [(0, 64), (len(whole) - 2400, len(whole)), (start, start + 200), (64, 9000)]
    for _ in range(data.draw(st.integers(1, 6))):
        low, high = data.draw(st.sampled_from(places))
        whole[data.draw(st.integers(low, high - 1))] = data.draw(st.sampled_from([0, 1, 127, 255]))
    (path := tmp_path / "changed.so").write_bytes(whole)
    outcome = None
    try:
        outcome = type(binaries.read(Candidate(path, "changed.so")))
    except FindingError as error:
        outcome = error.findings[0].code
    assert outcome in (binaries.Binary, "unreadable")


@settings(max_examples=300)
@given(
    entries=st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 99), st.integers(0, 99), st.integers(0, 130))
    ),
    size=st.integers(0, 400),
)
def test_the_fat_binary_reader_reports_only_what_is_written(entries, size):
    body = b"".join(struct.pack("<H2xIQ12xI32x", *entry) for entry in entries)
    data, found = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, size) + body, []
    with contextlib.suppress(ValueError):
        found = list(fatbin.containers(io.BytesIO(data), 0, len(data)))
    assert sum(len(c.cubins) + len(c.ptx) for _, c in found) <= size // 48
