"""Follows one call into an extension, or into an autograd.Function that may make one."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from gridkit.check.call import Argument, Call, pattern_of
from gridkit.check.watch import guards, naming
from gridkit.check.watch.shelf import Shelf
from gridkit.testing import _runs, _where
from gridkit.testing._call import is_plain
from gridkit.testing._parcel import Pickler, by_value
from gridkit.testing._subject import first_line

_MOST_GRADIENTS = 12  # Layouts that one call remembers.
_LEAST_ADDRESS = 2**40


@dataclass(frozen=True)
class Callee:
    name: str
    target: Any
    binaries: tuple[str, ...] = ()  # An autograd.Function has none of its own.

    @staticmethod
    def of_function(function: Any) -> "Callee | None":
        package = function.__module__.partition(".")[0]
        if package in ("torch", "gridkit"):
            return None
        name = f"{function.__module__}.{function.__name__}".removeprefix("__main__.")
        return Callee(name, function)


@dataclass
class _Kept:
    call: Call
    path: Path

    def write(self) -> None:
        self.call.write(self.path)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.callees: list[Callee] = []  # Those that it is inside.


def _gpu_of(tensors: list[Tensor]) -> torch.device | None:
    return next((x.device for x in tensors if x.is_cuda), None)


def _is_on_side_stream(gpu: torch.device | None) -> bool:
    return gpu is not None and torch.cuda.current_stream(gpu) != torch.cuda.default_stream(gpu)


def _cannot_be_read(tensors: list[Tensor]) -> bool:
    """While a graph is captured or a program traced, no values exist."""
    if any(x.is_meta or is_fake(x) for x in tensors):
        return True
    if _gpu_of(tensors) and torch.cuda.is_current_stream_capturing():
        return True
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def _arguments(names: list[str], args: Any, kwargs: Any, pickler: Pickler) -> Iterator[Argument]:
    names = names + [f"argument {n + 1}" for n in range(len(names), len(args))]
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        for path, x in pytree.tree_flatten_with_path(value)[0]:
            if (number := pickler.numbers.get(id(x))) is not None:
                yield Argument(number, name + pytree.keystr(path), guards.is_guarded(x))


class Watcher:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._thread, self._lock = shelf, _Thread(), threading.RLock()
        self._binaries: dict[Callee, set[str]] = {}  # Those that a Function was seen to call.
        self._latest: dict[object, _Kept] = {}  # By their kind.

    def _around(self) -> Callee | None:
        if self._thread.callees:
            return self._thread.callees[-1]
        function = getattr(torch._C._current_autograd_node(), "_forward_cls", None)
        return function and Callee.of_function(function)

    def _describe(self, callee: Callee, around: Callee | None, tensors: list[Tensor]) -> Call:
        caller, user = naming.callers()
        gpu = _gpu_of(tensors)
        return Call(
            callee.name,
            _where.describe(user.f_code.co_filename, user.f_lineno),
            f"{caller.f_code.co_filename}:{caller.f_lineno}",
            inside=around.name if around and callee.binaries else "",
            binaries=list(callee.binaries),
            is_on_gpu=gpu is not None,
            is_on_side_stream=_is_on_side_stream(gpu),
            is_on_other_gpu=gpu is not None and gpu.index != torch.cuda.current_device(),
        )

    def _keep(self, kept: _Kept, callee: Callee, args: Any, kwargs: dict[str, Any]) -> None:
        call, target = kept.call, callee.target
        if callee.binaries:
            file, _, line = call.site.rpartition(":")
            names = naming.as_written(file, int(line), len(args))
        else:
            has_context = target.setup_context is torch.autograd.Function.setup_context
            names = naming.parameters(target.forward, after_context=has_context)
            call.gradient_names = naming.parameters(target.backward, after_context=True)
            for method in ("forward", "backward"):
                call.definitions[method] = naming.place_of(getattr(target, method))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            call.autocast[kind] = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        for leaf in pytree.tree_leaves((args, kwargs)):
            sizes = leaf if isinstance(leaf, torch.Size) else [leaf]
            call.numbers += [size for size in sizes if type(size) is int]
        try:
            if any(_LEAST_ADDRESS <= number < 2**48 for number in call.numbers):
                raise ValueError("it seems to be given an address as a number")
            pickler = Pickler()
            with by_value():
                pickled = pickler.dumps((target, args, kwargs))
            call.arguments = list(_arguments(names, args, kwargs, pickler))
            self._shelf.put(kept.path, call, pickled, pickler)
        except Exception as error:  # An object's own way of being pickled may raise anything.
            call.not_kept = str(error) if isinstance(error, MemoryError) else first_line(error)
        kept.write()

    def _await_gradients(self, kept: _Kept, result: object, is_new: bool) -> None:
        """Also those of calls that are not kept, as each layer's may come in another layout."""

        def note(number: int, gradient: Tensor | None) -> None:
            if is_new:
                self._shelf.awaited.clear()
            if gradient is None or not is_plain(gradient):
                return
            entry = number, pattern_of(tuple(gradient.shape), gradient.stride())
            with self._lock:
                seen = kept.call.gradients
                if entry not in seen and len(seen) < _MOST_GRADIENTS:
                    seen.append(entry)
                    kept.write()

        for number, output in enumerate(_runs.held_by(result)):
            if output.grad_fn is not None:
                output.register_hook(hook := functools.partial(note, number))
                if is_new:
                    self._shelf.awaited.add(hook)

    @contextlib.contextmanager
    def _inside(self, callee: Callee, call: Call) -> Iterator[None]:
        self._thread.callees.append(callee)
        if callee.binaries:
            self._shelf.note_progress(call.inside or call.name, call.location)
        try:
            yield
        finally:
            self._thread.callees.pop()
            if callee.binaries:
                self._shelf.note_progress()
            if not self._thread.callees:
                guards.after_a_call()

    def call(self, callee: Callee, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = _runs.held_by((args, kwargs))
        if not tensors or _cannot_be_read(tensors):
            return run(*args, **kwargs)
        around = self._around()
        if around and callee.binaries:
            self._binaries.setdefault(around, set()).update(callee.binaries)
        call = self._describe(callee, around, tensors)
        layouts = [(x.dtype, x.device, x.dim(), x.requires_grad) for x in tensors]
        dense = [is_plain(x) and x.is_contiguous() for x in tensors]
        context = call.inside, call.site, call.is_on_side_stream, torch.is_grad_enabled()
        modes = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, str | bool | None)]
        kind = callee.name, *context, *layouts, *dense, *modes
        shapes = tuple(x.shape for x in tensors if is_plain(x))

        # Whether a Function calls an extension shows only afterwards, so its first call is kept.
        kept = None
        with self._lock:
            if callee.binaries or self._binaries.get(callee) != set():
                if callee.binaries:
                    self._shelf.stop_if_enough()
                if path := self._shelf.claim(callee.name, kind, shapes):
                    self._keep(kept := _Kept(call, path), callee, args, kwargs)
        with self._inside(callee, call):
            result = run(*args, **kwargs)
        with self._lock:
            if kept:
                call.binaries = sorted(
                    {*callee.binaries, *self._binaries.setdefault(callee, set())}
                )
                call.has_returned = True
                kept.write()
                self._latest[kind] = kept
                if not call.binaries:
                    self._shelf.discard(self._latest.pop(kind).path, kind, shapes)
            if latest := self._latest.get(kind):
                self._await_gradients(latest, result, is_new=kept is not None)
        return result
