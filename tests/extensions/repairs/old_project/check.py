"""Compares the installed operators with torch's own."""

import itertools
import unittest

import softclip  # noqa: F401
import torch
from torch.testing import assert_close

ops, raises = torch.ops.old, unittest.TestCase().assertRaisesRegex
torch.manual_seed(0)


def matrix(rows, columns, flip=False):
    """Column-major, with a gap after each column."""
    if flip:
        rows, columns = columns, rows
    return torch.randn(columns, rows + 2).T[:rows]


for dtype in (torch.float32, torch.float64):
    x = torch.randn(7, dtype=dtype)
    assert_close(ops.softclip(x), x / (1 + x.abs()))

flips = (False, True)
for (m, n, k), flip_a, flip_b in itertools.product([(3, 4, 5), (3, 1, 1), (1, 4, 5)], flips, flips):
    a, b, c = matrix(m, k, flip_a), matrix(k, n, flip_b), matrix(m, n)
    product = 2 * (a.T if flip_a else a) @ (b.T if flip_b else b)
    expected = product + 3 * c
    ops.gemm(a, flip_a, b, flip_b, 3, c)
    assert_close(c, expected)
    # Callers rely on it that a beta of 0 never reads the output.
    ops.gemm(a, flip_a, b, flip_b, 0, c.fill_(torch.nan))
    assert_close(c, product)

for flip in flips:
    a, x, y = matrix(3, 5, flip), torch.randn(10)[::2], torch.randn(9)[::3]
    expected = 2 * (a.T if flip else a) @ x + 3 * y
    ops.gemv(a, flip, x, y)
    assert_close(y, expected)

x, y = torch.randn(10).double()[::2], torch.randn(15).double()[::3]
expected = y + 2 * x
assert_close(ops.axpy_dot(2, x, y), (x @ expected).item())
assert_close(y, expected)

# BLAS leaves y alone for an alpha of 0, and for a matrix without columns.
ops.axpy_dot(0, x.fill_(torch.nan), y)
assert_close(y, expected)
y = torch.ones(3)
ops.gemv(matrix(3, 0), False, torch.ones(0), y)
assert_close(y, torch.ones(3))

assert ops.magnitude(-1.5) == 1.5
assert ops.take_variable(y) == (True, 1)
with torch.inference_mode():
    assert ops.take_variable(y) == (False, 1)

assert [ops.blocks(count) for count in (0, 1, 64, 65)] == [0, 1, 1, 2]

with raises(RuntimeError, "expected 1 axis, found 2"):
    ops.softclip(torch.ones(2, 2))
with raises(RuntimeError, "not implemented for 'Long'"):
    ops.softclip(torch.ones(2).long())
with raises(RuntimeError, r"\(5 vs. 6\)"):
    ops.gemm(matrix(3, 5), False, matrix(6, 4), False, 0, matrix(3, 4))
with raises(RuntimeError, "invalid argument 1: found a count of -3"):
    ops.blocks(-3)
