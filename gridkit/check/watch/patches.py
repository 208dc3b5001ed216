"""Steps in at each way into a compiled extension."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from gridkit.check.folder import Folder
from gridkit.check.watch import guards
from gridkit.check.watch.shelf import Shelf
from gridkit.check.watch.watcher import Callee, Watcher
from gridkit.system.binary import elf
from gridkit.testing import _compiled


class _Watched:
    """No function, which would become a method where a class holds it."""

    is_watched = True

    def __init__(self, watcher: Watcher, callee: Callee) -> None:
        functools.update_wrapper(self, callee.target)
        self._watcher, self._callee = watcher, callee

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._watcher.call(self._callee, self._callee.target, args, kwargs)

    def __reduce__(self) -> str:
        return str(self._callee.target.__name__)


def _watch_module(watcher: Watcher, folder: Folder, module: ModuleType, file: str) -> None:
    for name, value in list(vars(module).items()):
        full_name = f"{module.__name__}.{name}"
        if isinstance(value, BuiltinFunctionType):
            setattr(module, name, _Watched(watcher, Callee(full_name, value, (file,))))
        elif isinstance(value, ModuleType) and value.__name__ == full_name:
            _watch_module(watcher, folder, value, file)
        elif isinstance(value, type) and value.__module__ == module.__name__:
            is_plain_data = issubclass(value, BaseException) or hasattr(value, "__members__")
            if not is_plain_data:
                folder.note_class(full_name)


@functools.cache
def _constants(file: str) -> bytes:
    with elf.opened(Path(file)) as binary:
        return binary.constants()


def _watch_operators(watcher: Watcher) -> None:
    names = torch._C._dispatch_get_all_op_names()
    not_theirs = {name.partition("::")[0] for name in names} | {"gridkit", "prim"}

    @functools.cache
    def binaries(qualified: str) -> tuple[str, ...]:
        """The dispatcher does not tell where a kernel lies, but its binary spells the name."""
        namespace, _, name = qualified.partition("::")
        word = re.compile(re.escape(name.encode()) + rb"[(.\0]")
        files = [] if namespace in not_theirs else _compiled.loaded()
        return tuple(file for file in files if word.search(_constants(file)))

    def patch(kind: type, name_of: Callable[[Any], str]) -> None:
        original = kind.__call__

        def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, operator)
            if not (files := binaries(name := name_of(operator))):
                return run(*args, **kwargs)
            callee = Callee(f"torch.ops.{name.replace('::', '.')}", operator, files)
            return watcher.call(callee, run, args, kwargs)

        kind.__call__ = call  # type: ignore[method-assign]

    patch(torch._ops.OpOverloadPacket, lambda packet: packet._qualified_op_name)
    patch(torch._ops.OpOverload, lambda overload: overload._schema.name)


def _watch_functions(watcher: Watcher) -> None:
    original = vars(torch.autograd.Function)["apply"]

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = original.__get__(None, function)
        callee = Callee.of_function(function)
        return watcher.call(callee, run, args, kwargs) if callee else run(*args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]


def install(folder: str, most_bytes: int, patience: float) -> Callable[[ModuleType], None]:
    """Returns what to do with each compiled module that is loaded."""
    shared = Folder(Path(folder))
    watcher = Watcher(Shelf(shared, most_bytes, patience))
    guards.install()
    _watch_operators(watcher)
    _watch_functions(watcher)

    def on_load(module: ModuleType) -> None:
        file = getattr(module, "__file__", None)
        if file and _compiled.is_extension(file):
            _watch_module(watcher, shared, module, str(Path(file).resolve()))

    return on_load
