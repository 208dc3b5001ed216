import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gridkit.base import limits
from gridkit.selftest.operators import differences
from gridkit.toolchain import compilers, toolkits

ROOT = Path(__file__).parents[2]
# Real builds share their objects with each other, and with the install of scripts/test.sh.
OBJECTS = str(Path(os.environ.get("GRIDKIT_BUILD_DIR") or ROOT / "build").expanduser().absolute())
SIMULATED = bool(os.environ.get("GRIDKIT_SIMULATED_GPU"))
INDUCTOR = pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.hardware_on_cuda])


class MissingTool(pytest.skip.Exception):
    """Skips a test, unless the run requires its tools."""


def assert_agree(found, expected):
    """Tensors, or dictionaries of them, within the self-test's tolerances."""
    if isinstance(found, torch.Tensor):
        found, expected = {"value": found}, {"value": expected}
    assert found.keys() == expected.keys()
    for difference in differences(found, expected):
        assert difference.ok, difference


def python(*args, env=None, cwd=ROOT):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=900)


@functools.cache
def _toolkits():
    named, others = toolkits.discover(os.environ, compilers.discover(os.environ))
    return [toolkit for toolkit in ([named] if named else others) if toolkit.host]


def real_toolkit():
    if not _toolkits():
        raise MissingTool("no CUDA toolkit")
    return _toolkits()[0]


def need_memory(device, gib):
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else limits.memory()
    if free < gib * 2**30:
        pytest.skip(f"needs {gib} GiB")
