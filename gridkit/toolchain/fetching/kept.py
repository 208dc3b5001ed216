"""Puts a part into the cache, whole or not at all, and once however many installs want it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from gridkit.base import lock, masking
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.toolchain import parts
from gridkit.toolchain.fetching.download import MIRROR, DownloadError, Say, announce, download
from gridkit.toolchain.parts import Part, Source

# With less than this left after a failure, the disk is its cause, whatever the message says.
_FULL_BYTES = 2**20
_ELSEWHERE = "set XDG_CACHE_HOME to a writable folder with 2 GB free."


def _fix(part: Part, wanted: Sequence[Part], error: Exception, env: Mapping[str, str]) -> str:
    if "No space left" in str(error) or "quota exceeded" in str(error).lower():
        return f"The disk is full. Free some space, or {_ELSEWHERE}"
    if isinstance(error, OSError):
        return f"Make the cache writable, or {_ELSEWHERE}"
    if "No module named 'rattler'" in str(error):
        return "Run: pip install py-rattler"
    mirror = "PIP_INDEX_URL" if part.source == Source.PYPI else MIRROR
    if env.get(mirror):
        first = f"Check that {mirror} names a mirror of {part.source} within reach, or unset it."
    else:
        first = f"Check the network, or set {mirror} to a mirror of {part.source}."
    return (
        f"{first} For a node without a network, run this where there is one, and share or copy "
        "the cache: "
        f"gridkit cache fill {' '.join(each.name for each in wanted)}"
    )


def _fetch(part: Part, why: str, folder: Path, say: Say, env: Mapping[str, str]) -> None:
    for abandoned in folder.parent.glob(f".{folder.name}.*partial"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # Under a new name, as the child of a killed install may still write to its own.
    scratch = Path(tempfile.mkdtemp(".partial", f".{folder.name}.", folder.parent))
    try:
        download(part, why, scratch, say, env).rename(folder)
    except DownloadError:
        if shutil.disk_usage(scratch).free < _FULL_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder.parent)) from None
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def ensure(
    part: Part, why: str, wanted: Sequence[Part], say: Say, env: Mapping[str, str] = os.environ
) -> None:
    """A part that is there needs no network and no writable cache.

    `wanted` is all that the build still needs, for the advice if this fails.
    """
    folder = parts.folder(part, env)
    if os.path.isdir(folder):
        say(f"using {part} from {folder}, because {why}")
        return
    try:
        waiting = f"waiting for another install, which is fetching {part}"
        with lock.held(folder, lambda: announce(waiting, say)):
            if not folder.is_dir():
                _fetch(part, why, folder, say, env)
    except (OSError, DownloadError) as error:
        cause = " ".join(masking.masked(str(error)).split())[:400].rstrip(".")
        message, fix = f"it could not be fetched: {cause}.", _fix(part, wanted, error, env)
        raise FindingError(Finding.error(Code.HOST_TOOLCHAIN, str(part), message, fix)) from None
