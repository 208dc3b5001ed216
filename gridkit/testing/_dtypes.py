"""Finds where a program's tensors leave the dtype of its model."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from gridkit.testing._runs import tensors_in
from gridkit.testing._where import describe, users_line

_BYPASS = "code that bypasses the dispatcher"


class DtypeError(AssertionError):
    """An unexpected dtype appeared under `trace_dtypes`.

    Attributes:
        module: The module in which it first appeared, or None outside the model.
        operator: The operator that gave it.
        location: Your line.
        dtype: The dtype.

    Examples:
        >>> model = torch.nn.Linear(3, 2)
        >>> try:
        ...     with gridkit.testing.trace_dtypes(model):
        ...         model(torch.ones(3).double())
        ... except gridkit.testing.DtypeError as error:
        ...     print(error.dtype)
        torch.float64
    """

    module: str | None
    operator: str
    location: str
    dtype: torch.dtype


@dataclass(frozen=True)
class _Origin:
    module: str | None
    operator: str
    location: str


class _Tracer(TorchDispatchMode):
    """A stray dtype is reported only once it crosses a module's border or breaks an operator, as
    layers may widen their values inside. Until then it carries the place where it first appeared.
    """

    def __init__(self, model: nn.Module, expected: set[torch.dtype]) -> None:
        super().__init__()
        self._expected, self._origins = expected, WeakIdKeyDictionary()
        self._names = {
            m: f"{name or 'the model'} ({type(m).__name__})" for name, m in model.named_modules()
        }
        self._inside: list[str] = []

    def _strays(self, value: object) -> list[Tensor]:
        def allowed(x: Tensor) -> set[torch.dtype]:
            if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
                return {*self._expected, torch.float32, torch.get_autocast_dtype(x.device.type)}
            return self._expected

        return [x for x in tensors_in(value) if x.is_floating_point() and x.dtype not in allowed(x)]

    def _here(self, operator: str, location: str | None = None) -> _Origin:
        return _Origin(
            self._inside[-1] if self._inside else None, operator, location or users_line()
        )

    def _error(self, stray: Tensor, unseen: _Origin, noticed: str) -> DtypeError:
        origin = self._origins.get(stray, unseen)
        place = f"in {origin.module}" if origin.module else "outside the model"
        expected = " or ".join(sorted(map(str, self._expected)))
        error = DtypeError(
            f"expected {expected}, but {origin.operator} gave {stray.dtype} {place}\n"
            f"  at {origin.location}\n  It was noticed {noticed}."
        )
        error.module = origin.module
        error.operator = origin.operator
        error.location = origin.location
        error.dtype = stray.dtype
        return error

    def _unexpected(self, value: object) -> list[Tensor]:
        floats = [x for x in tensors_in(value) if x.is_floating_point()]
        return [x for x in floats if x.dtype not in self._expected]

    def _inherited_origin(self, made: Tensor, given: list[Tensor]) -> _Origin | None:
        causes = [x for x in given if x.dtype == made.dtype and x in self._origins]
        # A tensor without axes does not promote one that has them, so it comes last.
        causes.sort(key=lambda x: x.dim() == 0)
        return self._origins[causes[0]] if causes else None

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = self._unexpected((args, kwargs))
        try:
            result = operator(*args, **(kwargs or {}))
        except RuntimeError as failure:
            if given and any(word in str(failure).lower() for word in ("dtype", " type")):
                raise self._error(
                    given[0], self._here(_BYPASS), f"when {operator} failed"
                ) from failure
            raise
        for made in self._unexpected(result):
            if made not in self._origins:
                inherited = self._inherited_origin(made, given)
                self._origins[made] = inherited or self._here(str(operator))
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        unseen = self._here(_BYPASS if self._inside else "code before the tracing began")
        self._inside.append(self._names[module])
        if strays := self._strays((args, kwargs)):
            raise self._error(strays[0], unseen, f"in the input of {self._names[module]}")

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        try:
            if strays := self._strays(output):
                code = getattr(inspect.unwrap(module.forward), "__code__", None)
                location = describe(code.co_filename, code.co_firstlineno) if code else None
                noticed = f"in the output of {self._names[module]}"
                raise self._error(strays[0], self._here(_BYPASS, location), noticed)
        finally:
            self._inside = self._inside[:-1]


def _usual_dtype(model: nn.Module) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            sizes[parameter.dtype] += parameter.numel()
    if sizes.total() == 0:
        return torch.get_default_dtype()
    return max(sizes, key=lambda dtype: sizes[dtype])


@contextlib.contextmanager
def trace_dtypes(
    model: nn.Module, expected: torch.dtype | Iterable[torch.dtype] | None = None
) -> Iterator[None]:
    """Finds the place where an unexpected float dtype first appeared.

    A layer that widens its values inside and converts them back is not reported. For an extension
    that bypasses the dispatcher, the place is the call in which it allocated its result, or else
    the `forward` of the module that returned it.

    Args:
        model: The network that runs inside the block.
        expected: One dtype or several, by default that of most of the model's weights. Under
            autocast, float32 and the autocast dtype are expected too.

    Raises:
        DtypeError: A module took or returned another float dtype, or an operator failed on one.

    Examples:
        >>> model = torch.nn.Linear(3, 2)
        >>> with gridkit.testing.trace_dtypes(model):
        ...     y = model(torch.ones(3))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace_dtypes: expected a module, found {type(model).__name__}.")
    expected = _usual_dtype(model) if expected is None else expected
    tracer = _Tracer(model, {expected} if isinstance(expected, torch.dtype) else set(expected))
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                stack.enter_context(
                    module.register_forward_pre_hook(tracer.enter, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(tracer.leave, always_call=True))
        stack.enter_context(tracer)
        yield
