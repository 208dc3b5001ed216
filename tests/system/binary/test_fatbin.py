import subprocess

import pytest

from gridkit.base.findings import FindingError
from gridkit.build import recipe
from gridkit.build.audit import audit
from gridkit.system.binary import fatbin
from gridkit.system.machine import releases
from gridkit.system.machine.arch import parse_list
from tests.support.helpers import real_toolkit


def compiled(folder, listed, *flags):
    toolkit, targets = real_toolkit(), parse_list(listed).targets
    if not all(releases.can_build(toolkit.version, toolkit.archs, t.arch) for t in targets):
        pytest.skip(f"{toolkit} cannot build {listed}")
    (folder / "one.cu").write_text("__global__ void one(int* x) { *x = 1; }")
    command = [*recipe.nvcc_command(toolkit, targets), *flags, "-c", "one.cu", "-o", "one.o"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "one.o"


@pytest.mark.parametrize("flags", [(), ("-Xfatbin", "-compress-all")])
def test_the_reader_sees_what_nvcc_was_asked_for(tmp_path, flags):
    code = fatbin.read(compiled(tmp_path, "7.5;8.6+PTX;9.0a;10.0f+PTX", *flags))
    assert code.to_json() == {"cubins": ["7.5", "8.6", "9.0a", "10.0f"], "ptx": ["8.6", "10.0f"]}
    (container,) = code.containers
    assert {releases.cuda_of_ptx(ptx.isa) for ptx in container.ptx} == {real_toolkit().version}


def test_the_audit_takes_only_the_exact_plan(tmp_path):
    code = fatbin.read(compiled(tmp_path, "7.5;8.6+PTX"))
    audit(code, parse_list("7.5;8.6+PTX").targets)
    for other in ("7.5;8.6", "8.6+PTX", "7.5;8.0;8.6+PTX", "7.5+PTX;8.6+PTX"):
        with pytest.raises(FindingError, match=r"holds cubins for 7\.5;8\.6 and PTX for 8\.6"):
            audit(code, parse_list(other).targets)


def test_the_audit_refuses_a_binary_without_device_code():
    with pytest.raises(FindingError, match="no cubins"):
        audit(fatbin.read("/bin/sh"), parse_list("8.0").targets)


def test_a_damaged_file_is_unreadable(tmp_path):
    path = compiled(tmp_path, "8.0")
    whole = path.read_bytes()
    for damaged in (b"", whole[:200], whole.replace(b"\x50\xed\x55\xba", b"junk")):
        path.write_bytes(damaged)
        with pytest.raises(FindingError) as error:
            fatbin.read(path)
        assert error.value.findings[0].code == "unreadable"


def test_a_file_without_kernels_does_not_count_with_or_without_ptx(tmp_path):
    (tmp_path / "none.cu").write_text("int host_only() { return 1; }")
    targets = parse_list("7.5;8.6+PTX").targets
    command = [*recipe.nvcc_command(real_toolkit(), targets), "-c", "none.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    link = ["ld", "-r", compiled(tmp_path, "7.5;8.6+PTX"), "none.o", "-o", "both.o"]
    subprocess.run(link, cwd=tmp_path, check=True)
    code = fatbin.read(tmp_path / "both.o")
    audit(code, targets)
    assert code.containers.total() == 1
