"""What the binding does with arguments that no kernel takes."""

import pytest
import torch

from gridkit.native.launch import launch


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (
            {"points": torch.empty(2, dtype=torch.int8)},
            ValueError,
            "dtypes .* points .2. torch.int8",
        ),
        ({"grid": torch.ones([1] * 6)}, ValueError, "reverse_forward: .* at most 5 axes"),
        ({"more": 1}, TypeError, "only the kernel's arguments"),
    ],
)
def test_a_launch_refuses_what_no_kernel_takes(change, error, words):
    sound = {"grid": torch.ones(1, 2, 2, 2), "points": torch.empty(1, 8, 3)}
    with pytest.raises(error, match=words):
        launch("reverse_forward", **sound | change)


def test_a_launch_names_an_argument_that_is_missing_or_too_large():
    points, keys = torch.zeros(1, 2, 3), torch.empty(1, 2, dtype=torch.int64)
    with pytest.raises(TypeError, match="expected the argument scale"):
        launch("gridding_keys", points=points, keys=keys)
    with pytest.raises(TypeError, match="expected scale to fit its type"):
        launch("gridding_keys", points=points, keys=keys, scale=2**70)
