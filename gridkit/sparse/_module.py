"""Modules that take a sparse tensor, and a Sequential that mixes them with ordinary ones."""

from typing import Any

from torch import nn

from gridkit.sparse._batch_norm import apply_to_rows
from gridkit.sparse._tensor import SparseTensor


class Module(nn.Module):
    """A module that takes a SparseTensor. One that contains such a module need not say so."""


def _takes_sparse(module: nn.Module) -> bool:
    return isinstance(module, Module) or any(_takes_sparse(child) for child in module.children())


class Sequential(Module, nn.Sequential):
    """As torch's. A layer with no sparse module in it is applied to the features."""

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(input, SparseTensor) and not _takes_sparse(module):
                input = input.with_features(apply_to_rows(module, input.features))
            else:
                input = module(input)
        return input
