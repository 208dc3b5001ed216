import pytest

from gridkit.native import binaries
from gridkit.selftest.kernels import check_binary
from tests.emulator import building

CHECK = """
import os, pathlib, sys
from gridkit.native import binaries
from gridkit.selftest.kernels import check_binary
os.environ["GRIDKIT_EMULATOR_SEED"] = sys.argv[2]
checks = check_binary(binaries.load_file(pathlib.Path(sys.argv[1])), 0, "the emulator")
print(len(checks), "checks", *(check.failure for check in checks if check.failure))
"""


@pytest.mark.parametrize(("variant", "seed"), [("plain", 1), ("asan", 0), ("tsan", 3)])
def test_every_cuda_kernel_agrees_with_the_cpu_in_every_dtype(variant, seed):
    result = building.run_python(variant, CHECK, building.build(variant)[0], seed)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{4 * len(binaries.cpu().KERNELS)} checks\n"


# Without tensor cores and with 48 KiB for a block; a T4; two stages in place of three.
@pytest.mark.parametrize("architecture", ["60", "75", "86"])
def test_the_convolutions_agree_on_other_gpus(emulator, monkeypatch, architecture):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ARCH", architecture)
    monkeypatch.setattr(emulator, "KERNELS", ("conv_forward", "conv_weight_gradient"))
    assert [check.failure for check in check_binary(emulator, 0, architecture)] == [None] * 8
