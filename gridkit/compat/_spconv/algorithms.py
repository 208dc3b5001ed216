"""What spconv's choice of an algorithm changes: the order of new rows, and a weight's layout."""

import enum
import os
import sys

from gridkit.compat import _settings
from gridkit.compat._names import refuse


class ConvAlgo(enum.Enum):
    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


def default_constants() -> dict[str, object]:
    """Those of `spconv.constants` that change a result. 2.1 acts as if the first two were off."""
    is_newer = _settings.spconv_version != "2.1"
    return {
        "SPCONV_USE_DIRECT_TABLE": is_newer,
        "ALL_WEIGHT_IS_KRSC": is_newer,
        "FILTER_HWIO": os.environ.get("SPCONV_FILTER_HWIO") == "1",
        "SAVED_WEIGHT_LAYOUT": os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", ""),
    }


def _constant(name: str) -> object:
    """As the program has set it. A pickled model also runs where spconv was never imported."""
    constants = sys.modules.get("spconv.constants")
    return default_constants()[name] if constants is None else getattr(constants, name)


def is_native(algo: object, volume: int, fast_up_to: int = 32) -> bool:
    """Unless it is told otherwise, spconv takes Native for a kernel with many offsets."""
    return volume > fast_up_to if algo is None else algo is ConvAlgo.Native


def sorts_rows(native: bool, on_cuda: bool) -> bool:
    """Only spconv's direct table leaves the rows that a layer makes on CUDA in no order.

    Native has no such table. On the CPU it has an order of its own, which is the engine's too.
    """
    return not _constant("SPCONV_USE_DIRECT_TABLE") or (native and on_cuda)


def stores_kernel_first(where: str, native: bool) -> bool:
    """Whether a new layer's weight is `[*kernel_size, Cout, Cin]`."""
    for name in ("FILTER_HWIO", "SAVED_WEIGHT_LAYOUT"):
        if _constant(name) not in (False, "", "KRSC"):
            instead = "Unset it, and permute the checkpoint's weights to the layer's shape."
            refuse(where, f"SPCONV_{name}={_constant(name)}", instead)
    return native and not _constant("ALL_WEIGHT_IS_KRSC")
