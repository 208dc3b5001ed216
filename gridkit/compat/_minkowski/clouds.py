"""MinkowskiEngine's layers that act on each whole cloud, and pruning.

A `dimension` that they took in 0.4 follows from the input, and has no effect.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gridkit.compat._minkowski.layers import MinkowskiModuleBase
from gridkit.compat._minkowski.options import BroadcastMode, PoolingMode, mode_of, reduction_of
from gridkit.compat._minkowski.rows import Rows, check_rows
from gridkit.compat._minkowski.tensor import SparseTensor, on_key
from gridkit.compat._names import refuse
from gridkit.native import arguments
from gridkit.sparse import engine


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """The result has one site for each cloud, at the origin."""

    _HOW: ClassVar[str] = "mean"

    def __init__(self, average: Any = True, mode: object = None, dimension: object = None) -> None:
        super().__init__()
        where = type(self).__name__
        if not isinstance(average, bool):  # In 0.5 the mode is the first argument.
            average, mode = True, average
        if not average and (mode is not None or self._HOW == "max"):
            refuse(where, "average=False", "Use MinkowskiGlobalSumPooling.")
        self._how = self._HOW if average else "sum"
        if mode is not None:
            self._how = reduction_of(where, mode, "GLOBAL")

    @property
    def pooling_mode(self) -> PoolingMode:
        return mode_of(self._how, "GLOBAL")

    def forward(self, input: Rows, coordinates: None = None) -> SparseTensor:
        if coordinates is not None:
            refuse(type(self).__name__, "coordinates", "Leave them out: the origin is used.")
        check_rows(type(self).__name__, input)
        pooled = engine.reduce_rows(input.F, *input._clouds(), self._how)
        return on_key(pooled, input._manager.origin(), input._manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    _HOW = "sum"


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    _HOW = "max"


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each row the features of its cloud."""

    def __init__(self, dimension: object = None) -> None:
        super().__init__()

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return shared

    def forward(self, input: Rows, input_glob: SparseTensor) -> Any:
        where = type(self).__name__
        check_rows(where, input)
        check_rows(where, input_glob, SparseTensor)
        arguments.same_device(where, input=input.F, input_glob=input_glob.F)
        if any(input_glob.tensor_stride):
            raise ValueError(
                f"{where}: expected the result of a global pooling as the second input, found a "
                f"tensor of stride {input_glob.tensor_stride}."
            )
        at_origin = nn.functional.pad(input._items()[:, None], (0, input.D))
        rows = engine.find_rows(input_glob._sites, at_origin)
        return input._with(
            self._combine(input.F, engine.take_rows(input_glob.F, rows).to(input_glob.dtype))
        )


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    operation_type = BroadcastMode.ELEMENTWISE_ADDITON

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own + shared


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    operation_type = BroadcastMode.ELEMENTWISE_MULTIPLICATION

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own * shared


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return torch.cat([own, shared], 1)


def standardized(
    x: Rows, eps: float, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """To mean 0 and variance 1 within each cloud."""
    return engine.standardize(x.F, *x._clouds(), eps, 1, weight, bias)


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    _EPS: ClassVar[float] = 1e-8

    def __init__(self, num_features: int, dimension: object = None) -> None:
        super().__init__()
        self.num_features = arguments.integer(type(self).__name__, "num_features", num_features)
        self.weight = nn.Parameter(torch.ones(1, self.num_features))
        self.bias = nn.Parameter(torch.zeros(1, self.num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Rows) -> Any:
        check_rows(type(self).__name__, input)
        arguments.floats(type(self).__name__, "features", input.F, "N", self.num_features)
        engine.check_layer_device(type(self).__name__, input.F, self)
        return input._with(
            standardized(input, self._EPS, self.weight.flatten(), self.bias.flatten())
        )


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    _EPS = 1e-6


class MinkowskiPruning(MinkowskiModuleBase):
    def __init__(self, dimension: object = None) -> None:
        super().__init__()

    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        check_rows("MinkowskiPruning", input, SparseTensor)
        arguments.tensor("MinkowskiPruning", "mask", mask)
        # Programs squeeze the mask, which leaves no axis for a single row.
        mask = mask.flatten() if arguments.holds(mask.numel() == input.shape[0]) else mask
        if mask.dtype == torch.uint8:
            mask = mask.bool()
        kept = engine.prune(engine.as_native(input.F, input._sites), mask)
        key = input._manager._add(engine.sites_of(kept), "pruned")
        return on_key(kept.features, key, input._manager)
