"""Registers operators with torch's dispatcher, as torch.ops.gridkit.*."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from gridkit.native import arguments, memory, shortcut, streams

_LIBRARY = torch.library.Library("gridkit", "FRAGMENT")
_DEFINED: list[str] = []
Given = ParamSpec("Given")
Made = TypeVar("Made")


def cacheable(function: Callable[Given, Made]) -> Callable[Given, Made]:
    """For results that outlive the call: a later training step could not save inference tensors."""

    @functools.wraps(function)
    def call(*args: Given.args, **options: Given.kwargs) -> Made:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return function(*args, **options)
        with torch.inference_mode(False):
            return function(*args, **options)

    return call


def save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Keeps the tensor arguments for the backward pass, and the others as `ctx.options`."""
    ctx.save_for_backward(*(arg for arg in inputs if isinstance(arg, torch.Tensor)))
    ctx.options = [arg for arg in inputs if not isinstance(arg, torch.Tensor)]


def _guarded(name: str, kernel: shortcut.Call, cached: bool) -> tuple[shortcut.Call, shortcut.Call]:
    """The kernel for the CPU, and with the care that a GPU needs. Compiled graphs run these too."""
    schema = getattr(torch.ops.gridkit, name).default._schema.arguments
    places = shortcut.places_of_tensors(name, with_maps=True)
    # Python reads a tensor of `sizes`, which stays on the CPU.
    beside = [place for place in places if schema[place].name != "sizes"]

    def on_cpu(*args: Any) -> Any:
        for place in places:
            tensor = args[place] if place < len(args) else None  # torch leaves out last defaults.
            if tensor is not None and tensor.data_ptr() < memory.LOW_ADDRESS:
                memory.refuse_if_freed(name, tensor)
        return kernel(*args)

    def on_cuda(*args: Any) -> Any:
        index = args[0].get_device()
        stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else None
        for place in places:
            if place >= len(args) or (tensor := args[place]) is None:
                continue
            if tensor.get_device() != index and place in beside:
                named = {schema[at].name: args[at] for at in beside if at < len(args)}
                arguments.same_device(name, **named)
            if tensor.data_ptr() < memory.LOW_ADDRESS:
                memory.refuse_if_freed(name, tensor)
            if not tensor.is_floating_point():  # Nothing else is published.
                note = getattr(tensor.untyped_storage(), streams.NOTE, None)
                if note is not None and stream not in note.readers:
                    streams.acquire(tensor)
        result = kernel(*args)
        if cached:
            streams.publish(*result) if isinstance(result, tuple) else streams.publish(result)
        return result

    return on_cpu, on_cuda


def _hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would go on tracing inside the kernel's own Python."""
    disabled: Callable[..., Any] | None = None

    def call(*args: Any) -> Any:
        nonlocal disabled
        # Importing Dynamo takes a second, and without it nothing is traced.
        if "torch._dynamo" not in sys.modules:
            return kernel(*args)
        if torch.compiler.is_dynamo_compiling():  # It is looking at this very function.
            getattr(torch._dynamo, "skip_frame", torch._dynamo.graph_break)()
        if disabled is None:
            disabled = torch.compiler.disable(kernel)
        return disabled(*args)

    return call


def _below_autograd(name: str) -> shortcut.Call:
    def call(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(torch.ops.gridkit, name).default(*args)

    return call


def refuse_jit_trace(prefix: str) -> None:
    """For the operators whose names start so. A trace would record their sizes as constants."""

    def refuse(name: str, *args: Any) -> NoReturn:
        raise RuntimeError(
            f"gridkit.{name}: torch.jit.trace is not supported, as it would fix the sizes of this "
            "input in the graph.\nUse torch.export, torch.compile, or torch.onnx.export with "
            "dynamo=True."
        )

    for name in _DEFINED:
        if name.startswith(prefix):
            _LIBRARY.impl(name, functools.partial(refuse, name), "Tracer")


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup: Callable[..., None] | None = None,
    *,
    waits: bool = False,
    reads_host: bool = False,
    cached: bool = False,
) -> Callable[..., Any]:
    """Returns a function to call in place of `torch.ops.gridkit.<name>`: see shortcut.py.

    Each keyword keeps the operator out of the CUDA graphs of torch.compile.

    `waits`: it may wait for the GPU, which a graph cannot. `reads_host`: it reads a tensor on the
    CPU, whose values a graph would fix. `cached`: its results outlive the step, and a graph's next
    replay would overwrite them.
    """
    name = schema.partition("(")[0]

    # Without a rule, torch would only warn and go on with a gradient of zero.
    def refuse(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f"gridkit.{name} has no derivative. If it is an operator's gradient, that operator can "
            "be differentiated once.\nDetach the gradient, or drop create_graph=True."
        )

    tags = [torch.Tag.pt2_compliant_tag]
    if (waits or reads_host or cached) and hasattr(torch.Tag, "cudagraph_unsafe"):
        tags.append(torch.Tag.cudagraph_unsafe)
    _DEFINED.append(name)
    _LIBRARY.define(schema, tags=tuple(tags))
    kernel = cacheable(kernel) if cached else kernel
    on_cpu, on_cuda = _guarded(name, kernel, cached)
    backward = backward or refuse
    _LIBRARY.impl(name, _hidden_from_dynamo(on_cpu), "CPU")
    _LIBRARY.impl(name, _hidden_from_dynamo(on_cuda), "CUDA")
    torch.library.register_fake(f"gridkit::{name}", fake, lib=_LIBRARY)
    if "!" in schema:  # It updates an argument, and register_autograd takes no such operator.
        _LIBRARY.impl(
            name, shortcut.recording(name, _below_autograd(name), backward, setup), "Autograd"
        )
    else:
        torch.library.register_autograd(
            f"gridkit::{name}", backward, setup_context=setup, lib=_LIBRARY
        )
    return shortcut.around(name, kernel, on_cuda, backward, setup)
