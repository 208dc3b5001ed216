import os
import shlex
from dataclasses import replace

import pytest

from gridkit.base import limits
from gridkit.base.findings import UsageError
from gridkit.system.machine.releases import Version
from gridkit.toolchain import compilers, toolkits
from tests.support.helpers import real_toolkit


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_a_wrapper_leads_to_the_real_toolkit(tmp_path):
    real = real_toolkit()
    script(tmp_path / "my cuda/bin/nvcc", f'exec {shlex.quote(real.nvcc)} "$@"')
    env = os.environ | {"CUDA_HOME": str(tmp_path / "my cuda")}
    named, others = toolkits.discover(env, [real.host])
    assert named == real
    assert real not in others


def test_a_host_compiler_that_is_too_new_or_broken_is_passed_over(tmp_path):
    real = real_toolkit()
    too_new = replace(real.host, family="gcc", version=Version(99, 1))
    broken = replace(real.host, command=(str(script(tmp_path / "g++", "echo error: no; exit 1")),))
    env = os.environ | {"CUDA_HOME": real.home}
    assert toolkits.discover(env, [too_new, broken, real.host])[0].host == real.host
    unusable, _ = toolkits.discover(env, [too_new, broken])
    assert unusable.host is None
    assert f"accepts gcc up to {real.newest_gcc}" in unusable.problem
    assert "trial compile" in unusable.problem


def test_an_nvcc_that_does_not_run_is_a_fact_and_no_exception(tmp_path):
    script(tmp_path / "bin/nvcc", "echo 'error while loading shared libraries'; exit 127")
    named, _ = toolkits.discover(os.environ | {"CUDA_HOME": str(tmp_path)}, [])
    assert "error while loading" in named.problem


def test_cxx_may_have_a_launcher_flags_or_spaces(tmp_path):
    launcher = script(tmp_path / "ccache", 'exec "$@"')
    found = compilers.discover(os.environ | {"CXX": f"{launcher} g++ -pthread"})[0]
    assert (found.command[0], os.path.basename(found.executable)) == (str(launcher), "g++")
    spaced = str(script(tmp_path / "my tools/c++", 'exec g++ "$@"'))
    assert compilers.named_by("CXX", os.environ | {"CXX": spaced}).command == (spaced,)


def test_a_cxx_that_is_no_compiler_is_refused():
    with pytest.raises(UsageError, match=r"CXX: expected a working g\+\+ .* 'g\+\+-0'"):
        compilers.discover(os.environ | {"CXX": "g++-0"})


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/memory.max": "1000"}
        | {"sys/fs/cgroup/job/step/memory.max": "max", "sys/fs/cgroup/job/cpu.max": "50 100"},
        {"proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/"}
        | {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000"}
        | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100"}
        | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100"},
    ],
)
def test_control_groups_limit_processors_and_memory(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (limits.processors(tmp_path), limits.memory(tmp_path)) == (1, 1000)
