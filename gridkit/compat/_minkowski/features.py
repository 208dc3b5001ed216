"""MinkowskiEngine's wrappers of torch's layers and functions, which act on the features alone."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gridkit.compat._minkowski.layers import MinkowskiModuleBase
from gridkit.compat._minkowski.rows import Rows, check_rows
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import SyncedBatchNorm

_LAYERS = """
    AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU
    LogSigmoid LogSoftmax PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmin Softplus
    Softshrink Softsign Tanh Tanhshrink Threshold
"""
_FUNCTIONS = """
    alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid
    hardswish hardtanh leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu
    selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div
    l1_loss mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss
"""


class _Wrapper(MinkowskiModuleBase):
    """The child's name is part of a checkpoint's keys."""

    _CHILD: ClassVar[str] = "module"
    MODULE: ClassVar[Callable[..., nn.Module]]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()
        self.add_module(self._CHILD, type(self).MODULE(*args, **options))

    def forward(self, input: Rows) -> Any:
        check_rows(type(self).__name__, input)
        return input._with(engine.call_layer(getattr(self, self._CHILD), input.F))


class MinkowskiNonlinearityBase(_Wrapper):
    """A program's subclass sets MODULE to the torch layer that it wraps."""


class MinkowskiLinear(_Wrapper):
    _CHILD, MODULE = "linear", nn.Linear


class MinkowskiBatchNorm(_Wrapper):
    _CHILD = "bn"
    MODULE: ClassVar[Callable[..., nn.Module]] = nn.BatchNorm1d


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    MODULE = SyncedBatchNorm

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Converts each MinkowskiBatchNorm, and keeps its parameters and statistics."""
        if isinstance(module, MinkowskiBatchNorm):
            made = cls(1).train(module.training)
            made.bn = engine.synchronised(module.get_submodule("bn"), process_group)
            return made
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Rows) -> Any:
        where = type(self).__name__
        check_rows(where, input)
        arguments.floats(where, "features", input.F, "N", self.in_channel)
        engine.check_layer_device(where, input.F, self)
        waves = nn.functional.linear(input.F, self.kernel.T, self.bias[0]).sin()
        return input._with(waves * self.coef.to(waves.dtype))


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> Any:
        check_rows("MinkowskiToFeature", x)
        return x.F


def _wrapper_of(name: str) -> type:
    """The class `Minkowski<name>`, around torch's layer of that name."""
    fields = {"MODULE": getattr(nn, name), "__module__": __name__}
    return type(f"Minkowski{name}", (MinkowskiNonlinearityBase,), fields)


ACTIVATIONS = {f"Minkowski{name}": _wrapper_of(name) for name in _LAYERS.split()}
globals().update(ACTIVATIONS)  # Where pickle looks for them.
engine.NORMS[MinkowskiBatchNorm] = "bn"
engine.RELUS[ACTIVATIONS["MinkowskiReLU"]] = "module"


class _OnFeatures:
    def __init__(self, name: str, is_loss: bool) -> None:
        self.__name__, self._is_loss = name, is_loss

    def __call__(self, input: Rows, *args: Any, **options: Any) -> Any:
        check_rows(self.__name__, input)
        out: Tensor = getattr(nn.functional, self.__name__)(input.F, *args, **options)
        return out if self._is_loss else input._with(out)


FUNCTIONS = {name: _OnFeatures(name, is_loss=False) for name in _FUNCTIONS.split()}
FUNCTIONS |= {name: _OnFeatures(name, is_loss=True) for name in _LOSSES.split()}
