"""A Python environment: where its packages are, and which torch it has."""

import json
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gridkit.errors import Code, Finding, UsageError
from gridkit.toolchain import process
from gridkit.toolchain.releases import Version
from gridkit.toolchain.torch_build import TorchBuild

# It takes the current folder off the path before it imports anything.
_ASK = """import sys
sys.path = [entry for entry in sys.path if entry]
import json, os
facts = [sys.executable, sys.version_info[:2], os.path.dirname(os.__file__), sys.path]
print("\\n" + json.dumps(facts))
"""


@dataclass(frozen=True)
class Python:
    executable: Path
    version: Version
    sites: tuple[Path, ...]  # The search path without the standard library.
    torch: TorchBuild | None = None
    torch_folder: Path | None = None


def _torch(folder: Path) -> TorchBuild:
    text = (folder / "version.py").read_text(errors="replace")
    version = re.search(r"""^__version__\b.*?['"](.+?)['"]""", text, re.MULTILINE)
    cuda = re.search(r"""^cuda\b.*?['"](\d+\.\d+)""", text, re.MULTILINE)
    return TorchBuild(
        version[1] if version else "of unknown version", Version.parse(cuda[1]) if cuda else None
    )


def _ask(given: str | None) -> list[Any]:
    program = os.path.expanduser(given or sys.executable)
    if os.path.isdir(program):
        program = os.path.join(program, "bin", "python")
    outcome = process.run([shutil.which(program) or program, "-c", _ASK], 30)
    try:
        # Start-up files may print too, so the answer is the last line that looks like one.
        answers = [line for line in outcome.output.splitlines() if line.startswith('["')]
        return list(json.loads(answers[-1]))
    except (IndexError, ValueError):
        message = f"expected a Python interpreter, but {program} did not run as one: "
        fix = "Give the path of an environment or of its bin/python."
        finding = Finding.error(Code.SETTING, "--python", message + outcome.first_error, fix)
        raise UsageError(finding) from None


def examine(given: str | None = None) -> Python:
    """`given` is an interpreter, by name or path, or an environment's folder."""
    executable, version, standard, path = _ask(given)
    library = {standard, os.path.join(standard, "lib-dynload")}
    entries = [Path(entry) for entry in path if entry not in library and os.path.exists(entry)]
    sites = tuple(dict.fromkeys(entries))
    folder = next((s / "torch" for s in sites if os.path.isfile(s / "torch/version.py")), None)
    torch = _torch(folder) if folder else None
    return Python(Path(executable), Version(*version), sites, torch, folder)
