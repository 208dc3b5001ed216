"""Run during the install. On a machine with a GPU, it compares CUDA with the CPU too."""

import torch

from gridkit.testing import assert_op
from softclip import softclip


def main() -> None:
    x = torch.randn(3, 4, 5, 6, requires_grad=True)
    print(assert_op(softclip, (x,), reference=torch.nn.functional.softsign))
