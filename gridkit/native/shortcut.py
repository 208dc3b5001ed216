"""Runs an operator without torch's dispatcher, when the dispatcher has nothing to add.

A trip through `torch.ops` into a Python kernel costs more than a small layer's work on a GPU. In a
plain eager call, all it does is choose the device's kernel and record the gradient, and that is
done here instead. Every other call goes to the dispatcher.

torch lists what must see a call as *dispatch keys*: some on each tensor, and some on the thread. A
call is plain only if those are exactly the usual ones. So this steps aside for dispatch modes, fake
tensors, functorch, jit.trace, lazily negated views and other devices, and also for whatever torch
adds next. Three things have no key and are asked for by name: torch.compile, `__torch_function__`,
and the profiler, which would lose the operator's name.

An older torch, which cannot compare sets of keys, finds no call plain.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.autograd import profiler

from gridkit.native import memory

Call = Callable[..., Any]


def _keys(*names: str) -> Any:
    sets = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


def _usual_on(device: str) -> tuple[Any, Any]:
    inference = _keys(device, f"Autocast{device}")
    return inference | _keys(f"Autograd{device}", "ADInplaceOrView"), inference


# The second of each pair is for inference mode.
_USUAL_ON_THREAD = _keys("BackendSelect", "ADInplaceOrView"), _keys("BackendSelect")
_USUAL_ON_CPU, _USUAL_ON_CUDA = _usual_on("CPU"), _usual_on("CUDA")
_AUTOGRAD = _C.DispatchKey.AutogradFunctionality

# Not None inside torch.compile, even in the code that it leaves to Python after a graph break.
_dynamo_callback = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", lambda: "unknown")


def places_of_tensors(name: str, with_maps: bool) -> list[int]:
    """Among an operator's arguments. Only gridkit holds a map, so none is unusual or freed."""
    places = []
    for place, argument in enumerate(getattr(torch.ops.gridkit, name).default._schema.arguments):
        is_map = place > 0 and argument.name.endswith(("table", "order"))
        if "Tensor" in str(argument.type) and (with_maps or not is_map):
            places.append(place)
    return places


def recording(name: str, kernel: Call, backward: Call, setup: Call | None) -> Call:
    """The kernel, with the same rule for its gradient that the dispatcher has."""

    def forward(ctx: Any, *args: Any) -> Any:
        result = kernel(*args)
        if setup is not None:
            setup(ctx, args, result)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"gridkit_{name}", (torch.autograd.Function,), methods)
    # Function.apply only adds what functorch needs.
    apply: Call = super(torch.autograd.Function, function).apply
    return apply


def around(name: str, on_cpu: Call, on_cuda: Call, backward: Call, setup: Call | None) -> Call:
    """A function that does what `torch.ops.gridkit.<name>` does. Its first argument is a tensor.

    The arguments go by position, and are not converted: a tuple reaches the kernel as a tuple,
    where the dispatcher would make it a list.
    """
    dispatched = getattr(torch.ops.gridkit, name).default
    tensor_places = places_of_tensors(name, with_maps=False)
    recording_on_cpu = recording(name, on_cpu, backward, setup)
    recording_on_cuda = recording(name, on_cuda, backward, setup)

    def call(*args: Any) -> Any:
        # Dynamo is ruled out first, or it would trace the other questions.
        if (
            torch.compiler.is_compiling()
            or _dynamo_callback() is not None
            or _C._has_torch_function(args)
            or profiler._is_profiler_enabled
            or _C._dispatch_tls_local_include_set() not in _USUAL_ON_THREAD
        ):
            return dispatched(*args)
        is_cuda = args[0].is_cuda
        usual = _USUAL_ON_CUDA if is_cuda else _USUAL_ON_CPU
        for place in tensor_places:
            tensor = args[place]
            if tensor is None:
                continue
            if _C._dispatch_keys(tensor) not in usual:
                return dispatched(*args)
            if not is_cuda and tensor.data_ptr() < memory.LOW_ADDRESS:  # `on_cuda` asks by itself.
                memory.refuse_if_freed(name, tensor)
        if not (_C.is_grad_enabled() and _C._any_requires_grad(*args)):
            return on_cuda(*args) if is_cuda else on_cpu(*args)
        if _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):  # As inside another operator.
            return dispatched(*args)
        return recording_on_cuda(*args) if is_cuda else recording_on_cpu(*args)

    return call
