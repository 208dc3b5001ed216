"""Finds the Python state that a run can have read, from the code that it ran.

The search starts at the function and at the modules that ran. It follows closures, containers, and
the globals and attributes that this code names. What the code does not name, such as a log that
the caller keeps on the same object, costs a replay nothing and may change freely.
"""

import collections
import contextlib
import dis
import functools
import itertools
import logging
import random
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._contextlib import _DecoratorContextManager

from gridkit.sparse._graphed import refusals, values

# Code that names one of these can read attributes that it does not name.
_REFLECTIVE = {"vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple"}
_PLAIN_GETATTR = re.compile(r"getattr LOAD_\w+( LOAD_ATTR)*( LOAD_CONST){1,2} (PRE)?CALL")
_TABLES = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
_BOOKKEEPING = set(vars(nn.Module())) - set(_TABLES)  # As for backward hooks and state dicts.
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, itertools.count
# A replay logs nothing, and the others only note what they have to restore.
_IGNORED = logging.Filterer, torch.autocast, _DecoratorContextManager
# The attributes by which one callable leads to another.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


@functools.lru_cache(4096)
def _globals_of(code: types.CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]


def _computes_names(code: types.CodeType) -> bool:
    """`getattr(self.head, "bias", None)` does not: that name is among the code's constants."""
    if "getattr" in code.co_names:
        steps = dis.get_instructions(code)
        text = " ".join("getattr" if step.argval == "getattr" else step.opname for step in steps)
        if "getattr" in _PLAIN_GETATTR.sub("", text):
            return True
    return not _REFLECTIVE.isdisjoint(code.co_names)


def _is_a_librarys(module: str) -> bool:
    """The drop-ins' modules hold settings that programs assign, so they count as the program's."""
    is_ours = module.partition(".")[0] in ("torch", "gridkit", "builtins")
    return is_ours and not module.startswith("gridkit.compat")


class Trace:
    """The code that a run has entered."""

    def __init__(self) -> None:
        self.modules: dict[int, nn.Module] = {}
        # By identity, as the same lines in two files are equal.
        self.code: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}

    def note(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                self.modules[id(owner)] = owner
        self.code[id(code)] = code, frame.f_globals


class Reach:
    """The places that hold the state. Each comes with the name that a message gives it."""

    def __init__(self, roots: Iterable[object], trace: Trace) -> None:
        self.collections: list[tuple[Collection[Any], str, Any]] = []  # Live, and with any keys.
        self.sizes: list[tuple[Collection[Any], str]] = []
        self.items: list[tuple[Any, str, str]] = []
        self.attributes: list[tuple[object, str, str]] = []
        self.arrays: list[tuple[Any, str]] = []
        self.generators: list[tuple[Any, str]] = []
        self.on_gpu: list[tuple[Tensor, str]] = []
        self._trace = trace
        self._names: set[str] = set()  # Those in the program's code.
        self._all_names: set[str] = set()  # With those in torch's and gridkit's.
        self._is_reflective = False
        self._pending = collections.deque((root, "") for root in (*roots, *trace.modules.values()))
        for name in ("_global_forward_hooks", "_global_forward_pre_hooks"):
            self._pending.append((getattr(torch.nn.modules.module, name), name))
        self._read_code()
        seen: dict[int, object] = {}
        while self._pending:
            value, name = self._pending.popleft()
            if id(value) not in seen and not values.is_plain(value):
                seen[id(value)] = value
                self._visit(value, name)

    def _read_code(self) -> None:
        named: dict[tuple[int, str], dict[str, Any]] = {}
        for code, scope in self._trace.code.values():
            texts = (constant for constant in code.co_consts if isinstance(constant, str))
            names = {code.co_name, *code.co_names, *texts}
            self._all_names |= names
            if _is_a_librarys(scope.get("__name__", "")):
                continue
            self._names |= names
            is_the_programs = refusals.is_a_programs_file(code.co_filename)
            self._is_reflective |= is_the_programs and _computes_names(code)
            if is_the_programs or code.co_filename.startswith(refusals.GRIDKIT):
                named |= {(id(scope), name): scope for name in _globals_of(code) if name in scope}
        for (_, name), scope in named.items():
            self._item(scope, name, name)

    def _item(self, table: Any, key: str, name: str) -> None:
        self.items.append((table, key, name))
        self._pending.append((table[key], name))

    def _attribute(self, owner: object, key: str, name: str) -> None:
        self._pending.append((getattr(owner, key, None), name))
        self.attributes.append((owner, key, name))

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor) and value.is_cuda:
            self.on_gpu.append((value, name))
        elif issubclass(kind, values.ARRAYS):
            self.arrays.append((value, name))
        elif issubclass(kind, _GENERATORS):
            self.generators.append((value, name))
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind in _WRAPPERS:
            self._pending += [(getattr(value, key), name) for key in _WRAPPERS[kind]]
        elif value is sys.modules:  # Any import changes it. The drop-ins find their settings there.
            self._pending += [(value[key], key) for key in self._names & value.keys()]
        elif kind is weakref.ref:
            self._pending.append((value(), name))
        elif issubclass(kind, types.ModuleType):
            if not _is_a_librarys(value.__name__):
                for key in self._names & vars(value).keys():
                    self._item(vars(value), key, f"{name}.{key}")
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind.__module__ == __package__:  # An inner `graphed`, which only calls its function.
            self._pending.append((value.function, name))
        elif kind.__name__ == "cython_function_or_method":
            self._pending.append((getattr(value, "__self__", None), name))
        elif not issubclass(kind, _IGNORED):
            self._visit_contents(value, name)
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        if id(function.__code__) not in self._trace.code:
            return
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # It is empty.
                self._attribute(cell, "cell_contents", name)
        for key in ("__defaults__", "__kwdefaults__"):
            if getattr(function, key):
                self._attribute(function, key, f"a default of {function.__name__}")
        for key in self._names & vars(function).keys():
            self._item(vars(function), key, f"{function.__name__}.{key}")

    def _visit_class(self, kind: type) -> None:
        if not _is_a_librarys(kind.__module__):
            self.sizes.append((vars(kind), kind.__name__))
            for key in self._all_names & vars(kind).keys():
                if not key.startswith("__") or callable(vars(kind)[key]):
                    self._item(vars(kind), key, f"{kind.__name__}.{key}")
            self._pending += [(base, "") for base in kind.__bases__]

    def _visit_contents(self, value: Any, name: str) -> None:
        if isinstance(value, dict):
            # dict's own views are faster, but do not follow an OrderedDict's order.
            kind: Any = collections.OrderedDict if type(value) is collections.OrderedDict else dict
            self.collections.append((kind.values(value), name, kind.keys(value)))
            self.collections.append((kind.keys(value), name, None))
            self._pending += [(one, f"{name}[{key!r}]") for key, one in kind.items(value)]
        elif isinstance(value, values.SEQUENCES):
            if not isinstance(value, tuple | frozenset):
                self.collections.append((value, name, None))
            self._pending += [(one, f"{name}[{at}]") for at, one in enumerate(value)]

    def _visit_object(self, value: object) -> None:
        kind, table = type(value), values.attributes_of(value)
        is_a_librarys = any(_is_a_librarys(base.__module__) for base in kind.__mro__[:-1])
        names = self._all_names if is_a_librarys else self._names
        self._pending.append((kind, ""))
        for key in values.slots_of(kind):
            if self._is_reflective or key in names:
                self._attribute(value, key, f"{kind.__name__}.{key}")
        if table is None or kind is collections.OrderedDict:
            return
        keys = [key for key in table if self._is_reflective or key in names]
        self.attributes.append((value, "__class__", kind.__name__))
        if not isinstance(value, nn.Module):
            self.sizes.append((table, kind.__name__))
            for key in keys:
                self._item(table, key, f"{kind.__name__}.{key}")
            return
        # torch reads a module's attributes by computed names, so all of them are watched.
        self.collections.append((table.values(), kind.__name__, table.keys()))
        for key in dict.fromkeys([*_TABLES, *keys]):
            if key not in _BOOKKEEPING:
                self._pending.append((table.get(key), f"{kind.__name__}.{key}"))
