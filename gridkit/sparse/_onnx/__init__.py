"""Translates the sparse operators into standard ONNX ones, for `torch.onnx.export`.

Only this file is imported with `gridkit.sparse`. The others need the ONNX packages.
"""

import importlib
import sys

import torch

from gridkit.base.startup import AfterImport

# torch imports its own translations as its first export begins, and then reads the registry.
_TRANSLATIONS_OF_TORCH = "torch.onnx._internal.exporter._torchlib.ops"
_TRANSLATIONS = "sites", "levels", "maps", "voxels", "conv", "reductions", "counts", "aten"


def _register(*_: object) -> None:
    for name in _TRANSLATIONS:
        importlib.import_module(f"{__name__}.{name}")


def register_when_needed() -> None:
    if torch.__version__ < "2.13":  # The layers do not trace, and other models must still export.
        return
    if _TRANSLATIONS_OF_TORCH in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, AfterImport(_TRANSLATIONS_OF_TORCH, _register))
