"""Repaired code that runs on the host gives the values of the old libraries."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gridkit.extensions.repairs import overlay
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.repairing import SourceRepairs
from gridkit.extensions.repairs.rule import OURS
from tests.extensions.repairs.compiling import complaints, real_setup


def run(compiler, unit, *flags):
    program = unit.with_suffix("")
    env = os.environ | real_setup().variables
    subprocess.run([compiler, "-std=c++20", "-w", *flags, unit, "-o", program], env=env, check=True)
    return subprocess.check_output(program, text=True)


@pytest.mark.slow
def test_cub_and_thrust(tmp_path):
    unit = Path(shutil.copy(Path(__file__).with_name("cub_values.cu"), tmp_path))
    headers = [f"{OURS}/cub.h", f"{OURS}/thrust.h"]
    overlay.write(tmp_path, overlay.our_headers(headers))
    # cuda::maximum drops a NaN only from CUDA 13.2 on, so the values may not show its use.
    unit.write_text(
        unit.read_text() + "#if CUB_VERSION >= 300000\n"
        "static_assert(!std::is_base_of_v<cuda::maximum<>, cub::Max>);\n#endif\n"
    )
    run(real_setup().toolkit.nvcc, unit, *(f"--pre-include={tmp_path / h}" for h in headers))


@pytest.mark.slow
def test_a_missing_include_brings_the_overloads_for_float(tmp_path):
    unit = tmp_path / "a.cpp"
    unit.write_text('int main() { printf("%g %zu", 1. * abs(-1.5), sizeof(sqrt(2.f))); exit(0); }')
    assert SourceRepairs(tmp_path, tmp_path / "overlay", Installed.of(real_setup())).after_failure(
        complaints(unit)
    )
    assert run(real_setup().facts.compiler.executable, unit) == "1.5 4"
