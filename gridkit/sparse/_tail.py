"""The batch normalisation, residual and ReLU that follow a layer, run without calls of their own.

Together they take one pass over the features, and in inference none: the convolution applies them
as it writes. A layer with a hook is no part of a tail, so the hook sees what it always would.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gridkit.sparse._batch_norm import (
    call_layer,
    is_unhooked,
    tensors_for_kernels,
    with_own_kernels,
)

# The classes that a tail can stand in for, and not their subclasses. Each has the name of its
# child that is torch's layer, or "" if it is that itself. Sparse layers and drop-ins add theirs.
NORMS: dict[type, str] = {nn.BatchNorm1d: ""}
RELUS: dict[type, str] = {nn.ReLU: ""}
_PARTS = (NORMS, nn.BatchNorm1d), (RELUS, nn.ReLU)
# The `forward` of each kind of convolution that has `_with_tail(x, tail)` too.
TAILED_FORWARDS: set[Callable[..., Any]] = set()


class Tail(NamedTuple):
    owner: Any  # The module in the sequence that normalises, or None.
    norm: Any  # The BatchNorm1d that it is or has.
    relu: bool
    residual: Tensor | None = None  # Of the result's shape, and on its device.

    def folded(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, master: Tensor | None
    ) -> tuple[Any, ...] | None:
        """The last arguments of sparse_conv_with_tail, if that can serve this convolution.

        The norm is in eval mode.
        """
        _, group_in, channels = weight.shape
        norm, residual = self.norm, self.residual
        tensors: tuple[Any, ...] | None = (None,) * 4
        if norm is not None:
            tensors = tensors_for_kernels(norm, features, channels)
        if tensors is None or (norm is not None and tensors[0] is None):
            return None
        is_depthwise = group_in == 1 and channels == features.shape[1]
        if is_depthwise or (residual is not None and residual.dtype != features.dtype):
            return None
        given = features, weight, bias, master, residual, *tensors
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in given):
            return None
        return *tensors, residual, 0.0 if norm is None else norm.eps, self.relu

    def applied(self, features: Tensor) -> Tensor:
        residual = self.residual
        if self.norm is not None:
            if residual is None or residual.dtype == features.dtype:
                out = with_own_kernels(self.norm, features, self.relu, residual)
                if out is not None:
                    return out
            on_rows = getattr(self.owner, "_on_rows", None)  # It words its own errors.
            features = on_rows(features) if on_rows else call_layer(self.norm, features)
        features = features if residual is None else features + residual
        return features.relu() if self.relu else features


def fusable_at(layers: Sequence[nn.Module], at: int) -> tuple[Any, Tail | None, int]:
    """The convolution at this place or None, the tail that comes next, and the place after that.

    If nothing can be fused, the place is the next one. The caller has asked `may_replace_calls`.
    """
    kind, after = type(layers[at]), at
    convolution = None
    if kind.forward in TAILED_FORWARDS and kind.__call__ is nn.Module.__call__:
        convolution, after = layers[at], at + 1
    first = after
    found: list[Any] = [None, None]  # torch's own norm and ReLU.
    for place, (wrappers, wanted) in enumerate(_PARTS):
        if after < len(layers) and (child := wrappers.get(type(layers[after]))) is not None:
            layer = layers[after]._modules.get(child) if child else layers[after]
            if type(layer) is wanted:
                found[place], after = layer, after + 1
    norm, relu = found
    saves_a_pass = norm is not None or (convolution is not None and relu is not None)
    if not (saves_a_pass and is_unhooked(*layers[at:after], *filter(None, found))):
        return None, None, at + 1
    return convolution, Tail(None if norm is None else layers[first], norm, relu is not None), after
