"""Modules that take a sparse tensor, and a Sequential that mixes them with ordinary ones."""

from typing import Any

import torch
from torch import nn

from gridkit.sparse._batch_norm import apply_to_rows, is_plain
from gridkit.sparse._tensor import SparseTensor


class Module(nn.Module):
    """A module that takes a SparseTensor. One that contains such a module need not say so."""

    def _with_relu(self, x: SparseTensor) -> SparseTensor | None:
        """The ReLU of this layer's result, if it can give both in one pass over the features."""
        return None


def _takes_sparse(module: nn.Module) -> bool:
    return isinstance(module, Module) or any(_takes_sparse(child) for child in module.children())


def _fused(module: nn.Module, following: nn.Module, x: Any) -> SparseTensor | None:
    if torch.compiler.is_compiling() or not isinstance(module, Module):
        return None
    fits = isinstance(x, SparseTensor) and is_plain(following, nn.ReLU)
    return module._with_relu(x) if fits else None


class Sequential(Module, nn.Sequential):
    """As torch's. A layer with no sparse module in it is applied to the features."""

    def forward(self, input: Any) -> Any:
        waiting = list(self)
        while waiting:
            module = waiting.pop(0)
            fused = _fused(module, waiting[0], input) if waiting else None
            if fused is not None:
                input = fused
                del waiting[0]
            elif isinstance(input, SparseTensor) and not _takes_sparse(module):
                input = input.with_features(apply_to_rows(module, input.features))
            else:
                input = module(input)
        return input
