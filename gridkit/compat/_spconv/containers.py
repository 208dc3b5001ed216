"""spconv's modules that have no window."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gridkit.compat._spconv.functional import sparse_add
from gridkit.compat._spconv.tensor import SparseConvTensor, check_tensor, first_features
from gridkit.sparse import engine
from gridkit.sparse.engine import SYNCED_KINDS, SyncedBatchNorm


class SparseModule(nn.Module):
    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class _AppliedToFeatures(nn.Module):
    """Goes before a torch layer among the bases."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_AppliedToFeatures, nn.BatchNorm1d):
    def _check_input_dim(self, input: Tensor) -> None:
        super()._check_input_dim(input)
        engine.check_layer_device("SparseBatchNorm", input, self)


class SparseSyncBatchNorm(_AppliedToFeatures, SyncedBatchNorm):
    pass


SYNCED_KINDS.update(dict.fromkeys([SparseBatchNorm, SparseSyncBatchNorm], SparseSyncBatchNorm))


class SparseReLU(_AppliedToFeatures, nn.ReLU):
    pass


class SparseIdentity(_AppliedToFeatures, nn.Identity):
    pass


class Identity(nn.Identity):
    pass


def is_spconv_module(module: object) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseSyncBatchNorm, SparseReLU))


class SparseSequential(SparseModule, nn.Sequential):
    """A layer that is no SparseModule is applied to the features."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        by_name = len(args) == 1 and isinstance(args[0], dict)
        given = args[0].items() if by_name else enumerate(args)
        for name, module in (*given, *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"SparseSequential: expected a new name, found {name!r} again.")
        self.add_module(name, module)

    def _with_features(self, input: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        return input.replace_feature(features)

    def _before_sparse(self, at: int, input: SparseConvTensor) -> None:
        """Is told what the sparse layer at this place gets."""

    def forward(self, input: Any) -> Any:
        layers, at, fuses = list(self), 0, engine.may_replace_calls()
        while at < len(layers):
            module, after, convolution, tail = layers[at], at + 1, None, None
            if not isinstance(input, SparseConvTensor):
                input, at = module(input), after
                continue
            if fuses:
                convolution, tail, after = engine.fusable_at(layers, at)
            if is_spconv_module(module):
                self._before_sparse(at, input)
            if convolution is not None:
                input = convolution._with_tail(input, tail)
            elif tail is not None:
                input = self._with_features(input, tail.applied(input.features))
            elif is_spconv_module(module):
                input = module(input)
            else:
                input = self._with_features(input, engine.call_layer(module, input.features))
            at = after
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        check_tensor("ToDense", x)
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        check_tensor("RemoveGrid", x)
        x.grid = None
        return x


class ConcatTable(SparseModule):
    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]


class JoinTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        parts = [first_features("JoinTable", input), *(x.features for x in input[1:])]
        return input[0].replace_feature(torch.cat(parts, 1))


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sum(input[1:], start=input[0])


class AddTableMisaligned(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class SparseGlobalAvgPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        return _pool_clouds("SparseGlobalAvgPool", input, "mean")


class SparseGlobalMaxPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        return _pool_clouds("SparseGlobalMaxPool", input, "max")


def _pool_clouds(where: str, x: SparseConvTensor, how: str) -> Tensor:
    check_tensor(where, x)
    items = x._checked_level().indices[:, 0].long()
    return engine.reduce_rows(x.features, items, x.batch_size, how)
