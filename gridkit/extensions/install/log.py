"""The log of one install."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from gridkit.base.masking import masked
from gridkit.extensions.plan import Setup


class Log:
    def __init__(self, setup: Setup) -> None:
        """It starts with the settings and the versions, for whoever reads it later."""
        folder = setup.work / "logs"
        folder.mkdir(parents=True, exist_ok=True)
        handle, path = tempfile.mkstemp(".log", time.strftime("install-%Y%m%d-%H%M%S-"), folder)
        os.close(handle)
        self.path = Path(path)
        self.write("".join(f"{name}={value}\n" for name, value in setup.variables.items()))
        if torch := setup.python.torch:
            self.write(f"PyTorch version: {torch.version}\n")
            self.write(f"CUDA used to build PyTorch: {torch.cuda}\n")

    def write(self, text: str) -> str:
        """Returns the text as it was written, without secrets."""
        text = masked(text)
        # A disk that fills up must not interrupt pip while it replaces a package.
        with contextlib.suppress(OSError), open(self.path, "ab") as file:
            file.write(text.encode(errors="replace"))
        return text
