"""Runs as each Python of the program starts. It waits for torch, and imports nothing heavy."""

import sys
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from gridkit.base.startup import AfterImport


def install(**request: Any) -> None:
    early: list[ModuleType] = []
    on_load = early.append
    execute = ExtensionFileLoader.exec_module

    def execute_and_tell(loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        on_load(module)

    def watch(torch: ModuleType) -> None:
        nonlocal on_load
        from gridkit.check.watch import patches

        on_load = patches.install(**request)
        for module in early:
            on_load(module)

    ExtensionFileLoader.exec_module = execute_and_tell  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(0, AfterImport("torch", watch))
