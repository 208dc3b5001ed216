"""What the real g++ from conda-forge builds must outlive the cache."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from gridkit.build import recipe
from gridkit.build.plan import make_plan
from gridkit.extensions.variables import compiler_variables
from gridkit.system.binary import elf
from gridkit.toolchain import fetching
from gridkit.toolchain.facts import observe

pytestmark = pytest.mark.slow

SOURCE = """#include <stdexcept>
#include <string>
extern "C" int answer() {
  int threads = 0;
#pragma omp parallel num_threads(2) reduction(+ : threads)
  threads += 1;
  try {
    throw std::runtime_error(std::to_string(40 + threads));
  } catch (const std::exception& error) {
    return std::stoi(error.what());
  }
}
"""
LOAD = """import ctypes, sys
print(ctypes.CDLL(sys.argv[1]).answer(), open("/proc/self/maps").read())
"""


def test_a_copied_cache_builds_offline_and_the_binaries_outlive_it(tmp_path):
    first, copied, package = tmp_path / "cache", tmp_path / "copied cache", tmp_path / "package"
    env = os.environ | {"GRIDKIT_FETCH": "1", "GRIDKIT_CUDA": "0", "XDG_CACHE_HOME": str(first)}
    fetching.equip(observe(env), print, env, dry_run=True)
    assert not first.exists()
    fetching.equip(observe(env), print, env)
    first.rename(copied)
    env |= {"XDG_CACHE_HOME": str(copied), "GRIDKIT_CONDA_MIRROR": str(tmp_path / "nothing")}
    plan = make_plan(fetching.equip(observe(env), print, env))

    package.mkdir()
    (package / "a.cpp").write_text(SOURCE)
    flags = ["-fopenmp", "-fPIC", "-shared", "a.cpp", "-o"]
    subprocess.run([*recipe._linker(plan.compiler), *flags, "own.so"], cwd=package, check=True)
    for library in recipe.carried_libraries(plan):
        shutil.copy(library, package)
    settings = compiler_variables(plan.compiler, env)
    assert compiler_variables(plan.compiler, env | settings) == settings
    command = [settings["CXX"], *shlex.split(settings["LDFLAGS"]), *flags, "other.so"]
    subprocess.run(command, cwd=package, env=env | settings, check=True)
    shutil.rmtree(copied)

    loaded = {}
    for name in ("own.so", "other.so"):
        assert str(copied).encode() not in (package / name).read_bytes()
        command = [sys.executable, "-c", LOAD, package / name]
        loaded[name] = subprocess.check_output(command, text=True)
        assert loaded[name].startswith("42 ")
    assert str(package / "libgomp.so.1") in loaded["own.so"]
    with elf.opened(package / "own.so") as own, elf.opened(package / "other.so") as other:
        assert "libstdc++.so.6" not in own.linkage().needed
        assert "libstdc++.so.6" in other.linkage().needed
