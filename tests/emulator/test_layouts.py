import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import python, real_toolkit

HERE = Path(__file__).parent


@pytest.mark.slow
def test_mma_and_ldmatrix_layouts_are_cutes(tmp_path):
    cuda = Path(real_toolkit().cudart).parents[1] / "include"
    fetched = python("-m", "pip", "install", "--no-deps", "-t", tmp_path, "nvidia-cutlass==4.2.0.0")
    assert fetched.returncode == 0, fetched.stderr
    cute = next(tmp_path.rglob("include/cute")).parent
    # The real CUDA headers come before the emulator's.
    flags = [f"-I{folder}" for folder in (cute, cuda, cuda / "cccl", HERE / "include")]
    program = tmp_path / "compare"
    subprocess.run(
        ["g++", "-std=c++17", *flags, HERE / "cute_layouts.cpp", "-o", program], check=True
    )
    assert subprocess.check_output(program, text=True) == "0 of 2368 wrong\na mix-up is seen\n"
