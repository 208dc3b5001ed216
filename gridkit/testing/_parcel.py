"""A value for another process, with its tensors, compiled functions and operators.

The pickle names those by plain tuples, so a stored parcel refers to nothing of gridkit's.
"""

import contextlib
import functools
import importlib
import inspect
import io
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypedDict

import cloudpickle
import torch
from torch import Tensor

from gridkit.testing import _compiled, _layouts
from gridkit.testing._call import is_plain

INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ALIGNMENT = 512  # Of what torch allocates on a GPU, in bytes.


class Packed(TypedDict):
    """A tensor."""

    values: Tensor  # Contiguous, on the CPU.
    strides: tuple[int, ...]
    offset: int
    device: str
    requires_grad: bool
    is_parameter: bool


def _packed(x: Tensor) -> Packed:
    return {
        "values": x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True),
        "strides": x.stride(),
        "offset": int(x.storage_offset()) % (_ALIGNMENT // x.element_size()),
        "device": str(x.device),
        "requires_grad": x.requires_grad,
        "is_parameter": isinstance(x, torch.nn.Parameter),
    }


def unpacked(packed: Packed) -> Tensor:
    device = torch.device(packed["device"])
    if device.type == "cuda" and device.index >= torch.cuda.device_count() > 0:
        device = torch.device("cuda", 0)  # It is from a machine with more GPUs.
    x = _layouts.with_strides(packed["values"].to(device), packed["strides"], packed["offset"])
    if packed["is_parameter"]:
        return torch.nn.Parameter(x, packed["requires_grad"])
    return x.detach().requires_grad_(packed["requires_grad"])


def _operator_path(value: object) -> tuple[str, ...]:
    """Below torch.ops."""
    if isinstance(value, torch._ops.OpOverload):
        return (*value._schema.name.split("::"), value._overloadname)
    if isinstance(value, torch._ops.OpOverloadPacket):
        return tuple(value._qualified_op_name.split("::"))
    return (value.name,) if isinstance(value, torch._ops._OpNamespace) else ()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Collects the tensors, and leaves them out of the pickle."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self.tensors: list[Tensor] = []
        self.libraries = _compiled.loaded()
        self.numbers: dict[int, int] = {}  # By each tensor's id.

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def _in_extension(self, path: list[str]) -> tuple[Any, ...] | None:
        files = {_compiled.module_name(file): file for file in self.libraries}
        for end in range(len(path), 0, -1):
            name = ".".join(path[:end])
            file = getattr(sys.modules.get(name), "__file__", files.get(path[end - 1]))
            if file and _compiled.is_extension(file):
                return "compiled", name, file, *path[end:]
        return None

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if isinstance(value, Tensor) and is_plain(value):
            if id(value) not in self.numbers:
                self.numbers[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return "tensor", self.numbers[id(value)]
        if path := _operator_path(value):
            return "operator", *path
        if isinstance(value, ModuleType):
            return self._in_extension(value.__name__.split("."))
        # `gridkit check` puts objects of its own around compiled functions.
        value = value.__wrapped__ if hasattr(type(value), "is_watched") else value  # type: ignore[attr-defined]
        if isinstance(value, BuiltinFunctionType) and value.__module__:
            found = self._in_extension(value.__module__.split("."))
            return found and (*found, value.__name__)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, name: tuple[Any, ...]) -> Any:
        kind, *path = name
        if kind == "tensor":
            return self._tensors[path[0]]
        if kind == "operator":
            return functools.reduce(getattr, path, torch.ops)
        return functools.reduce(getattr, path[2:], _compiled.module(*path[:2]))


def _being_imported() -> list[ModuleType]:
    """Importing one of these again would run the code that has led here."""
    specs = {module: vars(module).get("__spec__") for module in _compiled.python_modules()}
    return [module for module, spec in specs.items() if getattr(spec, "_initializing", False)]


@contextlib.contextmanager
def by_value(roots: Sequence[object] = ()) -> Iterator[None]:
    """The user's own functions among `roots` take their globals along, as these are now."""
    homes = filter(None, map(inspect.getmodule, filter(inspect.isfunction, roots)))
    own = [m for m in homes if not (vars(m).get("__file__") or INSTALLED[0]).startswith(INSTALLED)]
    with contextlib.ExitStack() as undo:
        for module in {*own, *_being_imported()}:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@dataclass(frozen=True)
class Parcel:
    pickled: bytes
    tensors: list[Packed]
    folder: str
    path: list[str]
    packages: list[str]
    libraries: list[str]

    @staticmethod
    def of(value: object, roots: Sequence[object] = ()) -> "Parcel":
        pickler = Pickler()
        with by_value(roots):
            pickled = pickler.dumps(value)
        return Parcel.around(pickled, pickler)

    @staticmethod
    def around(pickled: bytes, pickler: Pickler) -> "Parcel":
        return Parcel(
            pickled,
            list(map(_packed, pickler.tensors)),
            os.getcwd(),
            list(map(str, sys.path)),
            [
                m.__name__
                for m in _compiled.packages_around(pickler.libraries)
                if m not in _being_imported()
            ],
            pickler.libraries,
        )

    def settle(self) -> None:
        """Makes this process, which must be one to throw away, import as the sender does."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        # What cannot be loaded may be of no concern to the value. If it is, that shows later.
        for name in self.packages:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        for file in set(self.libraries) - set(_compiled.loaded()):
            with contextlib.suppress(OSError):
                torch.ops.load_library(file)

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        return _Unpickler(self.pickled, tensors).load()

    def opened(self) -> Any:
        self.settle()
        return self.with_tensors(list(map(unpacked, self.tensors)))
