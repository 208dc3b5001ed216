"""Batch normalisation over the rows of all ranks. torch's own runs only on GPUs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gridkit.native import memory
from gridkit.sparse import _checks
from gridkit.sparse._batch_norm import spelled_out, update_statistics


def _moments(rows: Tensor, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, variance and number of all ranks' rows. Sums of squares would cancel."""
    # Gathered by a sum, as that is the one collective which every back end has on every device.
    each = rows.new_zeros(dist.get_world_size(group), 3, rows.shape[1], dtype=torch.float64)
    if len(rows):
        mean = rows.mean(0)
        own = each[dist.get_rank(group)]
        own[0] = len(rows)
        own[1] = mean
        own[2] = (rows - mean).square_().mean(0)
    dist.all_reduce(each, group=group)
    counts, means, variances = each.unbind(1)
    shares = counts / counts.sum(0).clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return mean.to(rows.dtype), variance.to(rows.dtype), counts[:, 0].sum().to(rows.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad_total, ctx.group), None


class _Standardize(torch.autograd.Function):
    """It returns the scale too, so that a second derivative sees how that depends on the rows."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, mean: Tensor, scale: Tensor, count: Tensor, group: Any
    ) -> tuple[Tensor, Tensor]:
        out, scale = (rows - mean).mul_(scale), scale.clone()
        ctx.group = group
        ctx.save_for_backward(out, scale, count)
        return out, scale

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_scale: Tensor) -> tuple[Tensor | None, ...]:
        out, scale, count = ctx.saved_tensors
        sums = torch.stack([grad_out.sum(0), (grad_out * out).sum(0) + grad_scale * scale])
        level, slope = _SumOverRanks.apply(sums, ctx.group) / count.clamp(min=1)
        return (grad_out - level - out * slope) * scale, None, None, None, None


class SyncedBatchNorm(_BatchNorm):
    """For plain tensors `[N, C, ...]`. Without a process group it is an ordinary one."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        **placement: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **placement)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm: expected features of shape [N, {self.num_features}], found "
                f"{list(input.shape)}."
            )

    def spans_ranks(self) -> bool:
        return self.training and dist.is_available() and dist.is_initialized()

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        _checks.beside_layer("SyncBatchNorm", input, self)
        if not self.spans_ranks():
            traced = torch.compiler.is_compiling() and input.dim() == 2
            return spelled_out(self, input) if traced else super().forward(input)
        last = input.movedim(1, -1)
        rows = last.reshape(-1, self.num_features).to(memory.wide(input.dtype))
        with torch.no_grad():
            mean, variance, count = _moments(rows, self.process_group)
            if self.track_running_stats:
                update_statistics(self, mean, variance, count)
        scale = (variance + self.eps).rsqrt()
        out: Tensor = _Standardize.apply(rows, mean, scale, count, self.process_group)[0]
        out = out.view(last.shape).movedim(-1, 1)
        # A new tensor either way, as a ReLU may change it in place. After that, an empty view would
        # drop out of a second derivative, and its rank out of the sums that the others wait for.
        each_channel = [-1] + [1] * (input.dim() - 2)
        out = out.clone() if self.weight is None else out * self.weight.view(each_channel)
        out = out if self.bias is None else out + self.bias.view(each_channel)
        return out.to(input.dtype)


_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, SyncedBatchNorm)
# What each class becomes. gridkit.compat adds its own.
SYNCED_KINDS: dict[type, type[SyncedBatchNorm]] = dict.fromkeys(_PLAIN, SyncedBatchNorm)


def synchronised(module: nn.Module, process_group: Any) -> nn.Module:
    """Replaces each batch normalisation in it, and keeps their parameters and statistics."""
    if isinstance(module, _BatchNorm):
        kind = SYNCED_KINDS.get(type(module))
        if kind is None:
            raise TypeError(
                f"convert_sync_batchnorm: expected torch's own batch normalisation, found the "
                f"subclass {type(module).__name__}.\nHold a BatchNorm1d as its child instead."
            )
        made = kind(1)
        vars(made).update(vars(module), process_group=process_group)
        return made
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = synchronised(child, process_group)
    return module
