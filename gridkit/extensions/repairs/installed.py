"""What the installed torch and CUDA toolkit have, read from their headers."""

import re
from collections.abc import Sequence
from pathlib import Path

from gridkit.extensions.plan import Setup


class Installed:
    @staticmethod
    def of(setup: Setup) -> "Installed":
        return Installed(setup.python.torch_folder, setup.cuda_homes)

    def __init__(self, torch: Path | None, cuda_homes: Sequence[str]) -> None:
        self.torch_folder = torch
        self._torch = [torch / "include", torch / "include/torch/csrc/api/include"] if torch else []
        self._cuda = [
            Path(home, name) for home in cuda_homes for name in ("include", "include/cccl")
        ]
        self._texts: dict[str, str] = {}

    def _find(self, header: str) -> Path | None:
        paths = (folder / header for folder in (*self._torch, *self._cuda))
        return next((path for path in paths if path.is_file()), None)

    def has(self, header: str) -> bool:
        return self._find(header) is not None

    def lacks(self, pattern: str, *headers: str) -> bool:
        """False if none of the headers is there, because then nothing is known."""
        for header in headers:
            if header not in self._texts:
                path = self._find(header)
                self._texts[header] = path.read_text(errors="replace") if path else ""
        text = "".join(self._texts[header] for header in headers)
        return bool(text) and not re.search(pattern, text)
