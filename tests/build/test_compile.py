import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gridkit.build import ninja, recipe
from gridkit.errors import FindingError
from gridkit.toolchain import limits
from gridkit.toolchain.arch import Target
from tests.support.helpers import ROOT, real_toolkit


def answer(sources, folder, flag):
    ninja.mirror(sources, folder / "csrc")
    item = ninja.Object("csrc/one.cpp", ("g++", "-fPIC", flag), "")
    ninja.build([ninja.Library("one.so", (item,), ("g++",))], folder, 1)
    copy = shutil.copy(folder / "one.so", folder / f"{len(os.listdir(folder))}.so")
    return ctypes.CDLL(copy).answer()


def test_no_stale_object_survives_a_change_of_flags_or_of_a_backdated_header(tmp_path):
    sources, folder = tmp_path / "my research $HOME", tmp_path / "arch build"
    sources.mkdir()
    (sources / "one.cpp").write_text('#include "one.h"\nextern "C" int answer() { return A + B; }')
    (sources / "one.h").write_text("#define B 10")
    assert [answer(sources, folder, f"-DA={a}") for a in (1, 2, 1)] == [11, 12, 11]
    (sources / "one.h").write_text("#define B 20")
    os.utime(sources / "one.h", (0, 0))
    assert answer(sources, folder, "-DA=2") == 22


def test_a_compile_error_is_named(tmp_path):
    (tmp_path / "sources").mkdir()
    (tmp_path / "sources/one.cpp").write_text("int answer() { return missing; }")
    with pytest.raises(FindingError, match=r"error: .missing. was not declared"):
        answer(tmp_path / "sources", tmp_path / "build", "-O1")


@pytest.mark.slow
@pytest.mark.parametrize("pick", [min, max], ids=["oldest", "newest"])
def test_kernels_compile_without_spills_local_memory_or_warnings(pick, tmp_path):
    toolkit = real_toolkit()
    command = recipe.nvcc_command(toolkit, [Target(pick(toolkit.archs))])
    strict = ["-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror", "-cubin"]

    def complaints(source):
        files = [source, "-o", tmp_path / source.replace("/", "_")]
        result = subprocess.run(
            [*command, *strict, *files], cwd=ROOT, capture_output=True, text=True
        )
        return result.returncode, result.stdout + result.stderr

    with ThreadPoolExecutor(limits.processors()) as pool:
        assert set(pool.map(complaints, recipe.sources(ROOT, "*.cu"))) == {(0, "")}
