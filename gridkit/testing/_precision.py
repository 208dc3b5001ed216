"""Makes torch compute float32 in float32, and puts the user's settings back exactly.

Since torch 2.9 there are two kinds of setting. The newer `fp32_precision` ones form a tree, in
which "none" follows the parent. Writing an older switch overwrites some of them, and reading one
raises while it disagrees with them.
"""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack

import torch

Setting = tuple[str, str]  # A back end and a kind of operator.

_HAS_TREE = hasattr(torch._C, "_get_fp32_precision_getter")
_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_CUDNN = [("cuda", "conv"), ("cuda", "rnn")]
_OTHERS = [("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")]

# What torch says to code that reads torch.backends.cudnn.allow_tf32 inside `full_precision()`.
CUDNN_SWITCH_ERROR = "whether allow_tf32 is enabled for cuDNN"


def _read(setting: Setting) -> str:
    return torch._C._get_fp32_precision_getter(*setting)


def _write(setting: Setting, value: str) -> None:
    torch._C._set_fp32_precision_setter(*setting, value)


def _own_values() -> dict[Setting, str]:
    """torch reports an inherited value as a setting's own, unless its parents are cleared."""
    values = {}
    for parent in _PARENTS:
        values[parent] = _read(parent)
        _write(parent, "none")
    values |= {setting: _read(setting) for setting in _CUDNN + _OTHERS}
    for parent in _PARENTS:
        _write(parent, values[parent])
    return values


def _override_tree(undo: ExitStack, cudnn: bool) -> None:
    own = _own_values()

    def override(setting: Setting) -> None:
        undo.callback(_write, setting, own[setting])
        _write(setting, "ieee")

    for setting in _OTHERS:
        override(setting)
    if cudnn:
        # These start in a state that follows the parent, and that no value can bring back.
        override(("cuda", "all"))
        for setting in _CUDNN:
            if _read(setting) != "ieee":
                override(setting)


@contextlib.contextmanager
def full_precision(cudnn: bool = True) -> Iterator[None]:
    """With `cudnn=False`, cuDNN is not used, and so its precision settings are left alone."""
    with ExitStack() as undo:
        if _HAS_TREE:
            _override_tree(undo, cudnn)
        elif cudnn:
            undo.callback(torch._C._set_cudnn_allow_tf32, torch._C._get_cudnn_allow_tf32())
            torch._C._set_cudnn_allow_tf32(False)
        if not cudnn:
            undo.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_cudnn_enabled(False)
        # The older switch for products must agree, or code that reads it would raise.
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield
