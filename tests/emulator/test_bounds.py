"""No call of an operator leaves its arrays: see "Bounds" in docs/kernels.md."""

import json
import os
from collections import defaultdict

import pytest
import torch

from gridkit.build import loader
from gridkit.native import binaries
from tests.emulator import building
from tests.support.every_operator import recorded_calls

SPOIL = "import sys; from tests.emulator.spoiled_calls import main; main(*sys.argv[1:])"

# A kernel that is told of one more row of features than there are, and then reads it.
OVERRUN = """
import pathlib, sys, torch
from gridkit.build import loader
from gridkit.native import binaries
features, table = torch.ones(3, 16), torch.tensor([[3]], dtype=torch.int32)
order, out = torch.zeros(1, dtype=torch.int32), torch.empty(1, 16)
given = dict(
    features=(features.data_ptr(), 0, (4, 16)),
    table=(table.data_ptr(), 4, (1, 1)),
    order=(order.data_ptr(), 4, (1,)),
    out=(out.data_ptr(), 0, (1, 16)),
)
loader.load_file(pathlib.Path(sys.argv[1])).pool_sum((0, 0, 1), given, None)
"""


def larger_calls():
    """For the paths that small inputs miss: trees, long sums, and several tiles of a layer."""
    points, values = torch.rand(1, 2100, 3) * 2 - 1, torch.randn(1, 2100, 2)
    table = torch.randint(-600, 600, (2, 1100), dtype=torch.int32).clamp(min=-1)
    order = torch.randperm(1100, dtype=torch.int32)
    features, weight = torch.randn(600, 8), torch.randn(2, 8, 40)
    rectified = torch.randn(600, 32).relu()
    return {
        "nearest_points": [points, points[:, :700].flip(2)],
        "gridding_dropping": [points, 3],
        "splat": [points, values, [2, 3, 4], False],
        "cubic_feature_sampling": [points, torch.randn(1, 5, 3, 3, 3), 1],
        "sparse_conv": [features, weight, None, table, order, None, None, None],
        # Mostly zeros, which the CPU skips.
        "sparse_conv_input_gradient": [rectified, torch.randn(2, 32, 32), table, order, [], 1],
        "sparse_conv_weight_gradient": [rectified, torch.randn(1100, 32), table, order, 1],
        "sparse_batch_norm": [
            features,
            None,
            None,
            features,
            0.1,
            True,
            True,
            None,
            None,
            None,
            0.1,
        ],
        "sparse_mean_rows": [values[0], torch.arange(2100) // 700, 3],
        "sparse_invert": [table, order, 600, False, 1],
    }


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A file of each operator's calls, with the CPU's packed maps and a GPU's sorted ones."""
    calls = defaultdict(list)
    for binary in (binaries.cpu(), loader.load_file(building.build("plain")[0])):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(binaries, "cpu", lambda binary=binary: binary)
            torch.default_generator.manual_seed(0)
            for operator, args in recorded_calls("cpu"):
                own = [a.detach().clone() if isinstance(a, torch.Tensor) else a for a in args]
                calls[operator.overloadpacket.__name__].append(own)
    for name, args in larger_calls().items():
        calls[name].append(args)
    torch.save(dict(calls), path := tmp_path_factory.mktemp("bounds") / "calls.pt")
    return path


def checked_binary(code):
    return building.build_cpu_with_asan() if code == "cpu" else building.build("asan")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "rounds"), [("cpu", 80), ("cuda", 50)])
def test_spoiled_calls_give_a_result_or_an_error(recorded, code, rounds):
    seed = os.environ.get("GRIDKIT_TEST_SEED", 0)
    result = building.run_python("asan", SPOIL, checked_binary(code), recorded, seed, rounds)
    if result.returncode != 0:
        pytest.fail(result.stderr.rpartition("Calling ")[2], pytrace=False)
    counts = json.loads(result.stdout)
    assert counts.keys() == torch.load(recorded).keys()
    # Checks that refused everything would leave the kernels untried.
    assert not [name for name, count in counts.items() if count.get("ran", 0) < rounds // 5]


@pytest.mark.slow
def test_an_overrun_of_a_tensor_would_be_reported():
    result = building.run_python("asan", OVERRUN, checked_binary("cpu"))
    assert "heap-buffer-overflow" in result.stderr
