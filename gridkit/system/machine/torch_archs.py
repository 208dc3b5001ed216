"""What torch's builder accepts in TORCH_CUDA_ARCH_LIST, which changes between its releases."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TorchArchs:
    names: Mapping[str, str]  # In torch's order, which has "Ampere+Tegra" before "Ampere".
    entries: frozenset[str]  # Such as "9.0a". Each may also have "+PTX".


# As of torch 2.14.
NEWEST = TorchArchs(
    names={
        "Kepler+Tesla": "3.7",
        "Kepler": "3.5+PTX",
        "Maxwell+Tegra": "5.3",
        "Maxwell": "5.0;5.2+PTX",
        "Pascal": "6.0;6.1+PTX",
        "Volta+Tegra": "7.2",
        "Volta": "7.0+PTX",
        "Turing": "7.5+PTX",
        "Ampere+Tegra": "8.7",
        "Ampere": "8.0;8.6+PTX",
        "Ada": "8.9+PTX",
        "Hopper": "9.0+PTX",
        "Blackwell+Tegra": "11.0",
        "Blackwell": "10.0;10.3;12.0;12.1+PTX",
        "Rubin": "10.7+PTX",
    },
    entries=frozenset(
        {"3.5", "3.7", "5.0", "5.2", "5.3", "6.0", "6.1", "6.2", "7.0", "7.2", "7.5"}
        | {"8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.3", "10.7", "11.0", "12.0", "12.1"}
        | {"9.0a", "10.0a", "10.3a", "10.7a", "11.0a", "12.0a", "12.1a"}
    ),
)


def read(torch_folder: Path | None) -> TorchArchs:
    """From that torch's source, as importing it may crash. NEWEST stands in for a missing one."""
    if torch_folder is None:
        return NEWEST
    try:
        source = (torch_folder / "utils/cpp_extension.py").read_text(errors="replace")
    except OSError:
        return NEWEST
    entries = re.search(r"supported_arches = \[([^\]]*)", source)
    names = re.search(r"named_arches = [^\[]*\[([^\]]*)", source)
    pair = r"""['"]([\w+]+)['"],\s*['"]([\w.;+]+)['"]"""
    return TorchArchs(
        dict(re.findall(pair, names[1])) if names else NEWEST.names,
        frozenset(re.findall(r"\d+\.\d[af]?", entries[1])) if entries else NEWEST.entries,
    )


def installed() -> TorchArchs:
    """Those of this Python's torch, which is not imported."""
    spec = importlib.util.find_spec("torch")
    return read(Path(spec.origin).parent if spec and spec.origin else None)
