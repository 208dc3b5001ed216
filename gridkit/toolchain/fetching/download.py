"""Downloads and unpacks one part, and tells the user about it."""

import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from gridkit.base import environment, process
from gridkit.system.machine import releases
from gridkit.toolchain import parts
from gridkit.toolchain.fetching import from_conda, layout
from gridkit.toolchain.parts import Cuda, Part, Source

Say = Callable[[str], object]
MIRROR = "GRIDKIT_CONDA_MIRROR"
_SECONDS_OF_SILENCE = 120


class DownloadError(Exception):
    pass


@contextlib.contextmanager
def _terminal() -> Iterator[TextIO | None]:
    """pip hides both streams of a build, but not the terminal itself."""
    try:
        descriptor = os.open("/dev/tty", os.O_WRONLY)
    except OSError:
        yield None
        return
    with open(descriptor, "w") as terminal:
        yield terminal


def announce(text: str, say: Say) -> None:
    say(text)
    if not sys.stdout.isatty() and not sys.stderr.isatty():
        with _terminal() as terminal:
            if terminal:
                print(f"\ngridkit: {text}", file=terminal)


def _channel(env: Mapping[str, str]) -> str:
    mirror = environment.text(env, MIRROR)
    if mirror and "://" not in mirror:
        return Path(mirror).expanduser().absolute().as_uri()
    return mirror or "conda-forge"


def _from_conda(
    part: Part, scratch: Path, prefix: Path, starting: Say, env: Mapping[str, str]
) -> list[str]:
    places = map(str, (scratch, prefix, parts.folder(part, env)))
    patience = str(environment.seconds(env, "GRIDKIT_FETCH_TIMEOUT", _SECONDS_OF_SILENCE))
    command = [sys.executable, from_conda.__file__, patience, *places, *layout.packages(part)]
    told: dict[str, Any] = {}
    with (
        _terminal() as terminal,
        subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=terminal or subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for this process to handle.
        ) as child,
    ):
        try:
            assert child.stdin
            child.stdin.write(os.fsencode(_channel(env)) + b"\n")
            child.stdin.flush()
            for line in child.stdout or ():
                news = json.loads(line)
                told |= news
                if "size" in news:
                    starting(f"{news['size'] / 1e6:.0f} MB")
        finally:
            child.kill()
            child.wait()
    if "done" not in told:
        raise DownloadError(told.get("error", "the download was stopped from outside"))
    return list(told["packages"])


def _from_pypi(part: Cuda, prefix: Path, starting: Say, env: Mapping[str, str]) -> list[str]:
    """Not into the environment, where torch pins other versions of some of these packages."""
    starting("about 100 MB")
    requirement = releases.pypi_requirement(part.version)
    pip = [sys.executable, "-m", "pip", "install", "--target", str(prefix), requirement]
    outcome = process.run(pip, math.inf, env)  # pip gives up on a silent server by itself.
    if not outcome.ok:
        raise DownloadError(outcome.first_error)
    return sorted(path.stem for path in prefix.glob("*.dist-info"))


def download(part: Part, why: str, scratch: Path, say: Say, env: Mapping[str, str]) -> Path:
    """Returns the finished folder, which lies in `scratch`."""
    is_mirrored = part.source == Source.CONDA_FORGE and environment.text(env, MIRROR)
    source = MIRROR if is_mirrored else part.source  # An address may hold a password.

    def starting(size: str) -> None:
        place = parts.folder(part, env)
        announce(f"fetching {part} ({size}) from {source} into {place}, because {why}", say)

    prefix = scratch / "prefix"
    if isinstance(part, Cuda) and part.source == Source.PYPI:
        packages = _from_pypi(part, prefix, starting, env)
    else:
        announce(f"looking up {part} in {source}", say)
        packages = _from_conda(part, scratch, prefix, starting, env)
        layout.adapt(part, prefix)
    (prefix / parts.MANIFEST).write_text("\n".join(packages) + "\n")
    return prefix
