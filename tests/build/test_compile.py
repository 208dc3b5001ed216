import ctypes
import os
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gridkit.build import ninja, recipe
from gridkit.errors import FindingError
from gridkit.toolchain import compilers, limits
from gridkit.toolchain.arch import Arch, Target
from tests.support.helpers import ROOT, MissingTool, real_toolkit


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


def test_the_bindings_are_reused_wherever_pip_puts_pybind11(tmp_path, monkeypatch):
    compiler = compilers.named_by("CXX", {**os.environ, "CXX": "g++"})
    before = recipe.bindings(compiler)
    monkeypatch.setattr(recipe.pybind11, "get_include", lambda: str(tmp_path))
    assert recipe.bindings(compiler) == before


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("conv_tensor_cuda.cu", ["HMMA", "LDSM", r"LDGSTS\S*\.128", r"STG\S*\.128"]),
        ("conv_gradient_tensor_cuda.cu", ["HMMA", r"LDGSTS\S*\.128"]),
    ],
)
def test_every_tensor_core_kernel_has_the_instructions_that_it_is_meant_to(
    source, wanted, tmp_path
):
    toolkit = real_toolkit()
    folders = Path(toolkit.nvcc).parent, Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
    if not (tool := shutil.which("nvdisasm", path=os.pathsep.join(map(str, folders)))):
        raise MissingTool("no nvdisasm")
    command = recipe.nvcc_command(toolkit, [Target(Arch(8, 0))])
    files = [f"csrc/sparse/{source}", "-o", tmp_path / "code"]
    subprocess.run([*command, "-cubin", *files], cwd=ROOT, check=True)
    text = subprocess.run([tool, "-c", tmp_path / "code"], capture_output=True, text=True).stdout
    kernels = [part for part in text.split("\n.text.") if re.match(r"\w*tensor_\w+_kernel", part)]
    assert len(kernels) >= 6
    for kernel in kernels:
        assert [name for name in wanted if not re.search(name, kernel)] == [], kernel[:200]
