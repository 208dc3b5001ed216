"""What a build leaves in the package about itself, as pip hides the output of one that succeeds."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gridkit.base.findings import Finding, Word

# Outside `gridkit`, so that the binaries are found from a checkout too.
PACKAGE = "_gridkit_native"
RECORD_FILE = "build.json"

REBUILD = "gridkit rebuild"


def source_hash(csrc: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cu"):
            digest.update(f"{path.relative_to(csrc)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


class CudaStatus(Word):
    """What a self-test found of CUDA. docs/selftest.md explains each."""

    VERIFIED = "verified"
    FAILED = "failed"
    NO_GPU = "no-gpu"
    NOT_BUILT = "not-built"
    SKIPPED = "skipped"  # Only in a record.


@dataclass(frozen=True)
class SelfTestVerdict:
    cuda: CudaStatus
    message: str


@dataclass(frozen=True)
class RecordedToolkit:
    version: str
    nvcc: str
    host_compiler: str | None


@dataclass(frozen=True)
class RecordedPlan:
    arch_list: str
    reasons: dict[str, str]  # Why each architecture was built.
    toolkit: RecordedToolkit | None  # None: for the CPU only.
    compiler: str
    instruction_sets: list[str]
    jobs: int

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "RecordedPlan":
        toolkit = fields["toolkit"]
        return RecordedPlan(
            arch_list=fields["arch_list"],
            reasons=fields["reasons"],
            toolkit=None if toolkit is None else RecordedToolkit(**toolkit),
            compiler=fields["compiler"],
            instruction_sets=fields["instruction_sets"],
            jobs=fields["jobs"],
        )


@dataclass(frozen=True)
class RecordedCode:
    """The architectures for which the CUDA binary holds each kind of code."""

    cubins: list[str]
    ptx: list[str]


@dataclass(frozen=True)
class Record:
    """The names of its fields, and of theirs, are the keys of the file and of the JSON report."""

    source_hash: str
    plan: RecordedPlan
    holds: RecordedCode
    notices: tuple[Finding, ...]
    selftest: SelfTestVerdict

    def save(self, package: Path) -> None:
        (package / RECORD_FILE).write_text(json.dumps(asdict(self), indent=1))

    @staticmethod
    def load(package: Path) -> "Record":
        fields = json.loads((package / RECORD_FILE).read_text())
        selftest = fields["selftest"]
        return Record(
            source_hash=fields["source_hash"],
            plan=RecordedPlan.from_json(fields["plan"]),
            holds=RecordedCode(**fields["holds"]),
            notices=tuple(Finding.from_json(notice) for notice in fields["notices"]),
            selftest=SelfTestVerdict(CudaStatus(selftest["cuda"]), selftest["message"]),
        )
