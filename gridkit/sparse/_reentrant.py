"""Stops reentrant checkpointing from losing a sparse block's gradients without a word.

It runs the block without a graph, and later gives a graph only to the plain tensors that the block
returned, and only if a plain tensor that it was given needs a gradient.
"""

import inspect
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils import _pytree as pytree

_MESSAGE = (
    "checkpoint: expected plain tensors, found a sparse one, whose gradients the reentrant form "
    "loses.\nPass use_reentrant=False, or give the block features and let it return features."
)


class _RaisesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return features.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError(_MESSAGE)


def _running_checkpoint() -> tuple[Any, FrameType] | None:
    """The context and the frame of torch's CheckpointFunction.forward, or of a library's copy."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward":
            ctx = frame.f_locals.get("ctx")
            if isinstance(ctx, FunctionCtx) and "checkpoint" in type(ctx).__name__.lower():
                return ctx, frame
        frame = frame.f_back
    return None


def _features(value: object) -> Tensor | None:
    """Those of gridkit's sparse tensor, or of a drop-in's."""
    found = getattr(value, "features", getattr(value, "feats", None))
    return found if isinstance(found, Tensor) else None


def _was_given_a_sparse_gradient(frame: FrameType) -> bool:
    given = pytree.tree_leaves(dict(frame.f_locals), is_leaf=lambda x: _features(x) is not None)
    return any(found is not None and found.requires_grad for found in map(_features, given))


def guarded(features: Tensor) -> Tensor:
    """The features for a new sparse tensor. Outside a reentrant checkpoint, they are unchanged."""
    # Forward-mode derivatives are off only in a Function's forward, and in inference mode.
    if torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled():
        return features
    if torch.is_inference_mode_enabled() or not isinstance(features, Tensor):
        return features
    running = _running_checkpoint()
    if running is None or features.requires_grad or not features.is_floating_point():
        return features
    ctx, frame = running
    if any(ctx.needs_input_grad):
        # If the block returns these as a plain tensor, the checkpoint replaces this history.
        with torch.enable_grad():
            marked: Tensor = _RaisesInBackward.apply(features.detach().requires_grad_())
        return marked
    if _was_given_a_sparse_gradient(frame):
        raise RuntimeError(_MESSAGE)
    return features
