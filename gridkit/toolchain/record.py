"""What a build leaves in the package about itself, as pip hides the output of one that succeeds."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gridkit.errors import Finding

# Outside `gridkit`, so that the binaries are found from a checkout too.
PACKAGE = "_gridkit_native"
_FILE = "build.json"

# pip's cache would hand back the same wheel, whatever the GPU.
REINSTALL = "pip install --no-cache-dir --force-reinstall --no-deps <gridkit's folder or git URL>"


def source_hash(csrc: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cu"):
            digest.update(f"{path.relative_to(csrc)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Record:
    source_hash: str
    plan: dict[str, Any]
    holds: dict[str, list[str]]
    notices: tuple[Finding, ...]
    selftest: dict[str, str]  # "cuda" and "message", as in the self-test's report.

    def save(self, package: Path) -> None:
        (package / _FILE).write_text(json.dumps(asdict(self), indent=1))

    @staticmethod
    def load(package: Path) -> "Record":
        fields = json.loads((package / _FILE).read_text())
        return Record(**fields | {"notices": tuple(map(Finding.from_json, fields["notices"]))})
