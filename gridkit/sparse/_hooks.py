"""Runs a module's backward hooks on the features of the sparse tensors that it takes and returns.

torch would skip them, as it attaches them to plain tensors only.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import BackwardHook

from gridkit.sparse._holder import FeatureHolder

Values = tuple[Any, ...]


class _Calls(threading.local):
    def __init__(self) -> None:
        self.running: list[tuple[nn.Module, BackwardHook]] = []


_calls = _Calls()


def _on_features(attach: Callable[[Values], Values], values: Values) -> Values:
    features = tuple(x._held if isinstance(x, FeatureHolder) else x for x in values)
    return tuple(
        x._holding(hooked) if isinstance(x, FeatureHolder) else hooked
        for x, hooked in zip(values, attach(features), strict=True)
    )


def _before(module: nn.Module, args: Values) -> Values:
    hooks, deprecated = nn.Module._get_backward_hooks(module)
    pre_hooks = nn.Module._get_backward_pre_hooks(module)
    if deprecated:
        raise TypeError(
            f"{type(module).__name__}: expected full backward hooks, found one of the deprecated "
            "kind, which cannot see a sparse tensor.\nUse register_full_backward_hook."
        )
    if not hooks and not pre_hooks:  # They have been removed.
        return args
    hook = BackwardHook(module, hooks, pre_hooks)
    _calls.running.append((module, hook))
    return _on_features(hook.setup_input_hook, args)


def _after(module: nn.Module, args: Values, result: Any) -> Any:
    if not _calls.running or _calls.running[-1][0] is not module:
        return result
    attach = _calls.running.pop()[1].setup_output_hook
    if type(result) is tuple:
        return _on_features(attach, result)
    return _on_features(attach, (result,))[0]


class RunsBackwardHooks(nn.Module):
    """torch calls these two at the start of a call, and only if there are such hooks."""

    def _get_backward_hooks(self) -> tuple[list[Any], list[Any]]:
        return self._get_backward_pre_hooks(), []

    def _get_backward_pre_hooks(self) -> list[Any]:
        if _before not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_before)
            self.register_forward_hook(_after, always_call=True)
        return []
