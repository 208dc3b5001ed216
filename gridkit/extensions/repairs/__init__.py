"""Repairs of C++ and CUDA sources that were written for an older torch, CUDA or compiler."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gridkit.extensions.repairs.environment import variables_for_any_project
    from gridkit.extensions.repairs.repairing import SourceRepairs

__all__ = ["SourceRepairs", "variables_for_any_project"]
_HOMES = {"SourceRepairs": "repairing", "variables_for_any_project": "environment"}


def __getattr__(name: str) -> object:
    """On demand: the hook imports `lookup` in builds that lack gridkit's dependencies."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
