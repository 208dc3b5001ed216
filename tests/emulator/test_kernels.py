import ctypes

import pytest

from gridkit.build.check.kernels import check_binary
from gridkit.native import binaries
from tests.emulator import building

CHECK = """
import os, pathlib, sys
from gridkit.build import loader
from gridkit.native import binaries
from gridkit.build.check.kernels import check_binary
os.environ["GRIDKIT_EMULATOR_SEED"] = sys.argv[2]
binary = loader.load_file(pathlib.Path(sys.argv[1]))
if sys.argv[3:]:
    os.environ["GRIDKIT_EMULATOR_ARCH"] = sys.argv[3]
    binary.KERNELS = "conv_forward", "conv_weight_gradient"
checks = check_binary(binary, 0, "the emulator")
print(len(checks), "checks", *(check.failure for check in checks if check.failure))
"""


@pytest.mark.parametrize(("variant", "seed"), [("plain", 1), ("asan", 0), ("tsan", 3)])
def test_every_cuda_kernel_agrees_with_the_cpu_in_every_dtype(variant, seed):
    result = building.run_python(variant, CHECK, building.build(variant)[0], seed)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{4 * len(binaries.cpu().KERNELS)} checks\n"


@pytest.mark.parametrize(("variant", "seed"), [("plain", 1), ("asan", 0), ("tsan", 2)])
def test_the_convolutions_of_9_0_agree_with_the_cpu(variant, seed):
    result = building.run_python(variant, CHECK, building.build(variant)[0], seed, 90)
    assert (result.returncode, result.stdout) == (0, "8 checks\n"), result.stderr


# In two types: four widths with the weights in either direction, and three of the weight gradient.
@pytest.mark.parametrize(("architecture", "forms"), [("90", 22), ("89", 0), ("100", 0)])
def test_the_self_test_reaches_wgmma_on_9_0_alone(emulator, monkeypatch, architecture, forms):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ARCH", architecture)
    monkeypatch.setattr(emulator, "KERNELS", ("conv_forward", "conv_weight_gradient"))
    taken = ctypes.CDLL(building.build("plain")[0]).emulator_take_product_forms
    taken()
    assert [check.failure for check in check_binary(emulator, 0, architecture)] == [None] * 8
    assert taken() == forms


# Without tensor cores and with 48 KiB for a block; a T4; two stages in place of three.
@pytest.mark.parametrize("architecture", ["60", "75", "86"])
def test_the_convolutions_agree_on_other_gpus(emulator, monkeypatch, architecture):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ARCH", architecture)
    monkeypatch.setattr(emulator, "KERNELS", ("conv_forward", "conv_weight_gradient"))
    assert [check.failure for check in check_binary(emulator, 0, architecture)] == [None] * 8
