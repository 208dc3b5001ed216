import numpy as np
import pytest

from gridkit.build.check.compare import compare


@pytest.mark.parametrize(
    ("dtype", "found", "expected", "ok"),
    [
        ("float32", [100, 1.001], [100, 1], True),
        ("float32", [100, 1.01], [100, 1], False),
        ("float64", [1 + 1e-10], [1], False),
        ("float16", [1 + 2**-10], [1], True),
        ("float16", [1 + 2**-9], [1], False),
        ("bfloat16", [100, 1.05], [100, 1], False),
        ("float32", [np.nan], [np.nan], False),
        ("float32", [np.inf, 2], [np.inf, 1], False),
        ("float32", [1e-30], [0], False),
        ("float32", [0, 0], [0], False),
        ("int64", [2**60 + 1], [2**60], False),
    ],
)
def test_what_counts_as_agreement(dtype, found, expected, ok):
    assert compare("x", np.array(found), np.array(expected), dtype).ok == ok
