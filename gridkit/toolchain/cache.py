"""gridkit's own folder, for what it fetches, builds and logs."""

import os
from collections.abc import Mapping
from pathlib import Path


def folder(env: Mapping[str, str] = os.environ) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gridkit").absolute()
