"""All that touches the private parts of torch's exporter."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

from gridkit.sparse._onnx.graph import Array, recording

Translation = TypeVar("Translation", bound=Callable[..., Any])


def _given(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_given(item) for item in argument]
    return Array(argument) if isinstance(argument, ir.Value) else argument


def _returned(result: Array | None) -> Any:
    """None stands for a result that only a gradient reads. No node computes it."""
    # The exporter renames what it is handed, so that must be a value of its own.
    return ir.Value() if result is None else opset18.Identity(cast(Any, result.value))


def translates(name: str) -> Callable[[Translation], Translation]:
    """The function gets the arguments of `torch.ops.gridkit.<name>`, with arrays for tensors."""

    def register(translation: Translation) -> Translation:
        @functools.wraps(translation)
        def translate(*args: Any, **named: Any) -> Any:
            assert _core.current_tracer is not None
            with recording(_core.current_tracer.nodes):
                made = translation(*map(_given, args), **{k: _given(v) for k, v in named.items()})
            return tuple(map(_returned, made)) if isinstance(made, tuple) else _returned(made)

        onnx_impl(getattr(torch.ops.gridkit, name).default, no_compile=True)(translate)
        return translation

    return register
