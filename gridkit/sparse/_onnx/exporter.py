"""All that touches the private parts of torch's exporter."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch._ops import OpOverload
from torch.onnx._internal import _lazy_import
from torch.onnx._internal.exporter import _core, _registration
from torch.onnx._internal.exporter._torchlib._torchlib_registry import _registry
from torch.utils._pytree import tree_leaves, tree_map_only

from gridkit.sparse._onnx.graph import Array, recording

Translation = TypeVar("Translation", bound=Callable[..., Any])


def _returned(result: Array | None) -> Any:
    """None stands for a result that only a gradient would read. No node computes it."""
    # The exporter renames what it is handed, so that must be a value of its own.
    return ir.Value() if result is None else opset18.Identity(cast(Any, result.value))


def _for_the_exporter(translation: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(translation)
    def translate(*args: Any, **named: Any) -> Any:
        assert _core.current_tracer is not None
        args, named = tree_map_only(ir.Value, Array, (args, named))
        with recording(_core.current_tracer.nodes):
            made = translation(*args, **named)
        return tuple(map(_returned, made)) if isinstance(made, tuple) else _returned(made)

    return translate


def _register(operator: OpOverload, function: Callable[..., Any]) -> None:
    """A custom translation comes before torch's, and after one that the user passes."""
    _registry.append(
        _registration.OnnxDecompMeta(
            function, operator, None, is_custom=True, skip_signature_inference=True
        )
    )


def translates(name: str) -> Callable[[Translation], Translation]:
    """The function gets the arguments of `torch.ops.gridkit.<name>`, with arrays for tensors."""

    def register(translation: Translation) -> Translation:
        _register(getattr(torch.ops.gridkit, name).default, _for_the_exporter(translation))
        return translation

    return register


@functools.cache
def _translation_of_torch(operator: OpOverload) -> Callable[..., Any] | None:
    """The one that the exporter would choose. It has some itself, and the rest in onnxscript."""
    for own in _registry:
        if own.fx_target is operator and not (own.is_custom or own.is_complex):
            return own.onnx_function
    for other in cast(Any, _lazy_import).onnxscript_apis.get_torchlib_ops():
        if other.qualified_name == operator.name() and not other.is_complex:
            return cast(Callable[..., Any], other.function)
    return None


def _traced(value: object) -> Any:
    """The node of torch's graph that this came from, or None."""
    return (value.producer() or value).meta.get("node") if isinstance(value, ir.Value) else None


def as_written(operand: Any) -> Any:
    """A Python number that the exporter has made into a tensor, or else the operand itself."""
    traced = _traced(operand)
    is_number = traced is not None and traced.target is torch.ops.aten.scalar_tensor.default
    return traced.args[0] if is_number else operand


def _is_in_a_sparse_model(args: object) -> bool:
    for value in tree_leaves(args):
        if (traced := _traced(value)) is not None:
            operators = (node.target for node in traced.graph.nodes)
            return any(getattr(each, "namespace", "") == "gridkit" for each in operators)
    return False


def supplies(
    *operators: OpOverload, where: Callable[..., bool] = lambda *_, **__: True
) -> Callable[[Translation], Translation]:
    """For torch's own operators, `where` that is true of their arguments.

    A model without gridkit's operators keeps torch's translation, and so its file is what it was.
    """

    def choose(operator: OpOverload, ours: Callable[..., Any], *args: Any, **named: Any) -> Any:
        theirs = _translation_of_torch(operator)
        if theirs is None or (where(*args, **named) and _is_in_a_sparse_model(args)):
            return ours(*args, **named)
        return theirs(*args, **named)

    def register(translation: Translation) -> Translation:
        for operator in operators:
            chosen = functools.partial(choose, operator, _for_the_exporter(translation))
            _register(operator, chosen)
        return translation

    return register
