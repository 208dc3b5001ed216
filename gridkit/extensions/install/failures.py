"""Why a run of pip failed."""

import io
import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from gridkit.base.findings import Code, Finding, Severity
from gridkit.diagnose.explain.engine import explain
from gridkit.extensions.plan import Setup

# What pip itself prints, with its cause and the fix.
_DOWNLOAD_FAULTS = (
    (
        r"User for \S+: ERROR|ERROR: HTTP error 40[13] "
        r"|could not read Username|Authentication failed",
        "the server wants a login, or has refused this one.",
        "Put the right one in ~/.netrc, or in the URL.",
    ),
    (r"ERROR: HTTP error 404 ", "the server has no such file.", "Correct the URL."),
    (
        r"^(?:tarfile\.ReadError|zipfile\.BadZipFile|gzip\.BadGzipFile|EOFError: Compressed)",
        "the archive is damaged, or is none.",
        "Download or make it again.",
    ),
)


def _full_disk(setup: Setup) -> Finding:
    places = dict.fromkeys([setup.work, Path(tempfile.gettempdir()), Path(sys.prefix)])
    room = ", ".join(f"{shutil.disk_usage(place).free / 1e6:.0f} MB in {place}" for place in places)
    fix = "Free some space, or point XDG_CACHE_HOME and TMPDIR at a larger disk."
    return Finding.error(Code.BUILD_PROCESS, "the disk", f"it is full. Free now: {room}.", fix)


def _versions(setup: Setup) -> dict[str, str]:
    torch = setup.python.torch
    versions = {"torch": torch.version, "torch_cuda": torch.cuda} if torch else {}
    return {name: str(version) for name, version in versions.items() if version}


def _of_pip(message: str, fix: str, line: str = "") -> Finding:
    return Finding(Code.BUILD_PROCESS, Severity.ERROR, "pip", message, fix, line=line)


def causes(output: str, setup: Setup) -> list[Finding]:
    """From the last run alone: the errors of earlier ones have been repaired."""
    if full := re.search(r".*(No space left on device|Disk quota exceeded).*", output):
        return [replace(_full_disk(setup), line=full[0].strip()[:300])]
    for sign, message, fix in _DOWNLOAD_FAULTS:
        if shown := re.search(rf"^.*(?:{sign}).*$", output, re.MULTILINE):
            return [_of_pip(message, fix, shown[0].strip()[:300])]
    explained = explain(io.BytesIO(output.encode()), known=_versions(setup))
    # Their subjects are line numbers of this excerpt, which nobody sees.
    found = [replace(f, subject="the build", line=hit.line) for f, hit in explained.findings]
    # torch's builder blames a missing CUDA_HOME for what is a CPU build of torch.
    if not setup.targets and any("CUDA_HOME" in finding.line for finding in found):
        return [replace(notice, severity=Severity.ERROR) for notice in setup.notices]
    if explained.has_error:
        return found
    if "ResolutionImpossible" in output:
        message = "it pins versions that do not go with your torch, which gridkit never changes."
        return [_of_pip(message, "To install it without its dependencies, add: -- --no-deps")]
    if unknown_option := re.search(r"^no such option: (.*)", output, re.MULTILINE):
        message = f"it has no option {unknown_option[1]}."
        return [Finding.error(Code.SETTING, "pip", message, "Correct what follows the --.")]
    line = explained.unexplained.line if explained.unexplained else ""
    return [*found, _of_pip("it failed for no known cause.", "Read the log.", line)]
