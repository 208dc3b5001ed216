import ctypes
import functools
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import instructions
import pytest

from gridkit.base import limits
from gridkit.base.findings import FindingError
from gridkit.build import ninja, recipe
from gridkit.build.plan import WGMMA
from gridkit.system.machine.arch import Arch, Target
from gridkit.toolchain import compilers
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


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """A source's cubin for one architecture. Any spill, local memory or warning is an error."""
    toolkit, folder = real_toolkit(), tmp_path_factory.mktemp("cubins")
    strict = ["-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror", "-cubin"]

    @functools.cache
    def cubin(arch, source):
        path = folder / f"{Path(source).stem}.{arch}"
        command = [*recipe.nvcc_command(toolkit, [Target(arch)]), *strict, source, "-o", path]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert (result.returncode, result.stdout + result.stderr) == (0, "")
        return path

    def cubins(arch, sources):
        with ThreadPoolExecutor(limits.processors()) as pool:
            return list(pool.map(functools.partial(cubin, arch), sources))

    return cubins


@pytest.mark.slow
@pytest.mark.parametrize("pick", [min, max], ids=["oldest", "newest"])
def test_kernels_compile_without_spills_local_memory_or_warnings(pick, compiled):
    cubins = compiled(pick(real_toolkit().archs), recipe.sources(ROOT, "*_cuda.cu"))
    assert all(cubin.stat().st_size > 0 for cubin in cubins)


def main_loops(compiled, arch):
    if not (tool := instructions.find_nvdisasm(real_toolkit().nvcc)):
        raise MissingTool("no nvdisasm")
    cubins = compiled(arch, instructions.SOURCES)
    return {k: v for cubin in cubins for k, v in instructions.main_loops(tool, cubin).items()}


@pytest.mark.slow
def test_the_main_loops_spend_their_instructions_on_products(compiled):
    loops = main_loops(compiled, Arch(8, 0))
    assert len(loops) == 32 and all(loop["LDGSTS"] for loop in loops.values())
    for dtype in ("Half", "BFloat16"):
        for width, most in {128: 4, 64: 6, 32: 10}.items():
            forward = loops["tensor_forward_kernel", dtype, width]
            gradient = loops["tensor_gradient_kernel", dtype, width]
            assert forward.total() <= most * forward["HMMA"]
            assert gradient.total() <= 7 * gradient["HMMA"]
    for (kernel, dtype, _), loop in loops.items():
        if dtype == "float":
            assert loop["HMMA"] if "tensor" in kernel else loop["FFMA"] >= 0.7 * loop.total()


@pytest.mark.slow
def test_wgmma_is_neither_serialised_nor_spilled(tmp_path):
    if not (tool := instructions.find_nvdisasm(real_toolkit().nvcc)):
        raise MissingTool("no nvdisasm")
    command = [*recipe.nvcc_command(real_toolkit(), [WGMMA]), "-Xptxas=-v", "-cubin"]
    command += ["csrc/sparse/conv_sm90a.cu", "-o", tmp_path / "cubin"]
    log = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"C75\d\d|[Ww]arning|erialized", log)
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", log) == [("0", "0")] * 12
    listing = subprocess.check_output([tool, "-c", tmp_path / "cubin"], text=True)
    kernels = re.split(r"\n\s*\.section\s+\.text\.", listing)[1:]
    assert len(kernels) == 12 and " HMMA" not in listing
    # ptxas serialises products by waiting after each of them.
    assert all(text.count("HGMMA") >= 4 and text.count("WARPGROUP.DEPBAR") == 1 for text in kernels)


@pytest.mark.slow
def test_a_t4_gets_its_tensor_cores_for_float16_alone(compiled):
    for (kernel, dtype, width), loop in main_loops(compiled, Arch(7, 5)).items():
        assert bool(loop["HMMA"]) == (dtype == "Half"), (kernel, dtype, width)
