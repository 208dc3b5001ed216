"""The log of one install."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from gridkit.base.masking import masked


class Log:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        handle, path = tempfile.mkstemp(".log", time.strftime("install-%Y%m%d-%H%M%S-"), folder)
        os.close(handle)
        self.path = Path(path)

    def write(self, text: str) -> str:
        """Returns the text as it was written, without secrets."""
        text = masked(text)
        # A disk that fills up must not interrupt pip while it replaces a package.
        with contextlib.suppress(OSError), open(self.path, "ab") as file:
            file.write(text.encode(errors="replace"))
        return text
