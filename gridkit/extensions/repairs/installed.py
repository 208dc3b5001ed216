"""What the installed torch and CUDA toolkit have, read from their headers."""

import re
from pathlib import Path

from gridkit.extensions.plan import Setup


class Installed:
    def __init__(self, setup: Setup) -> None:
        torch, toolkit = setup.python.torch_folder, setup.toolkit
        self.torch_folder = torch
        self._torch = [torch / "include", torch / "include/torch/csrc/api/include"] if torch else []
        self._cuda = []
        if toolkit:
            homes = [Path(toolkit.home), Path(toolkit.cudart or toolkit.nvcc).parent.parent]
            self._cuda = [home / name for home in homes for name in ("include", "include/cccl")]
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
