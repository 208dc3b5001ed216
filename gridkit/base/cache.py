"""gridkit's own folder, for what it fetches, builds and logs."""

import errno
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gridkit.base.findings import Code, Finding

_LEAST_FREE_BYTES = 64 * 2**20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def folder(env: Mapping[str, str] = os.environ) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gridkit").absolute()


def obstacle(place: Path) -> OSError | None:
    """Why no work can be done in this folder, which is made if it is missing."""
    try:
        place.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(place).free < _LEAST_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with tempfile.TemporaryFile(dir=place) as trial:  # Only a write shows a quota.
            trial.write(bytes(2**16))
    except OSError as error:
        return OSError(error.errno, error.strerror, str(place))
    return None


def finding_for(error: OSError) -> Finding:
    """Blames the cache only for what happened in it."""
    path = Path(os.path.abspath(os.fsdecode(error.filename))) if error.filename else None
    in_cache = path is not None and (path.is_relative_to(folder()) or path in folder().parents)
    message = f"{error.strerror or error}{f': {path}' if path else ''}."
    if in_cache:
        fix = "Point XDG_CACHE_HOME at a folder that you can write to, with 2 GB free."
    elif error.errno in _NO_ROOM:
        fix = "Free some space, or point TMPDIR and XDG_CACHE_HOME at a larger disk."
    else:
        fix = "Check that it exists, and that you may read and write it."
    return Finding.error(Code.BUILD_PROCESS, "the cache" if in_cache else "a file", message, fix)
