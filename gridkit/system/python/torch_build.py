"""An installed build of torch, as far as it can be known without running it."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from gridkit.base.findings import FindingError
from gridkit.system.binary import fatbin
from gridkit.system.binary.fatbin import DeviceCode
from gridkit.system.machine.releases import Version

CUDA_LIBRARY = "lib/libtorch_cuda.so"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: Version | None
    folder: Path | None = None

    def __str__(self) -> str:
        return f"torch {self.version}"

    @staticmethod
    def read(folder: Path) -> "TorchBuild":
        text = (folder / "version.py").read_text(errors="replace")
        version = re.search(r"""^__version__\b.*?['"](.+?)['"]""", text, re.MULTILINE)
        cuda = re.search(r"""^cuda\b.*?['"](\d+\.\d+)""", text, re.MULTILINE)
        return TorchBuild(
            version[1] if version else "of unknown version",
            Version.parse(cuda[1]) if cuda else None,
            folder,
        )

    @functools.cached_property
    def code(self) -> DeviceCode | None:
        """The device code of torch's own kernels, or None if there is none to be read."""
        if self.folder is None:
            return None
        try:
            code = fatbin.read(self.folder / CUDA_LIBRARY)
        except FindingError:
            return None  # The doctor reports a damaged library, and so does `import torch`.
        return code if code.containers else None
