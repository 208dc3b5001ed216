"""gridkit's own binaries: plan, compile, audit, test, keep, load and rebuild. No torch."""

import importlib

__all__ = ["BuildExtension"]


def __getattr__(name: str) -> object:
    # Late, because it imports torch, and gridkit's own build has none.
    if name != "BuildExtension":
        raise AttributeError(f"module 'gridkit.build' has no attribute {name!r}")
    return importlib.import_module("gridkit.extensions.build_extension").BuildExtension
