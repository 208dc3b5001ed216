"""torchvision and torchaudio, which are published for each torch and need no rebuild."""

import re
from dataclasses import replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from gridkit.base.findings import Code, Cure, Finding, Severity
from gridkit.diagnose.doctor.faults import Fault, as_one
from gridkit.diagnose.doctor.observe import Observed
from gridkit.diagnose.doctor.search import Candidate
from gridkit.system.python import commands, torch_fit, torch_wheels
from gridkit.system.python.torch_build import TorchBuild

# The ways in which a build for another torch shows. The first that is seen names the finding.
_SIGNS = (Code.TORCH_ABI, Code.CUDA_VERSION_MISMATCH, Code.CPU_ONLY_BUILD)


def is_companion(source: Candidate) -> bool:
    return source.package in torch_wheels.COMPANIONS


def _version(torch: TorchBuild) -> Version | None:
    try:
        return Version(torch.version)
    except InvalidVersion:
        return None


def fix(name: str, seen: Observed) -> str:
    """How to get the build of `name` that goes with this torch."""
    torch = seen.python.torch
    if torch is None:
        return torch_fit.fix(seen.python, seen.machine)
    version = _version(torch)
    is_published = version and not version.is_prerelease
    wanted = torch_wheels.companions_of(version.release).get(name) if version else None
    if not (is_published and wanted):
        return f"Get {name} from where {torch} came from, as no release is known to go with it."
    words = ["--force-reinstall", "--no-deps", f"{name}=={wanted}"]
    # Only torch's own index puts the kind of build into the version that pip records.
    recorded = seen.packages["torch"].version if "torch" in seen.packages else torch.version
    if build := re.search(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$", recorded):
        words += ["--index-url", f"{torch_wheels.INDEX}/{build[1]}"]
    return f"Install the one that goes with {torch}: {commands.pip(seen.python, 'install', *words)}"


def _unmet(source: Candidate, torch: TorchBuild, seen: Observed) -> Finding | None:
    """Whether its metadata asks for another torch."""
    package = seen.packages.get(source.package or "")
    metadata = package.metadata if package else ""
    if source.archive:
        metadata = seen.found.metadata.get(source.archive, "")
    line = re.search(r"^Requires-Dist: *(torch *\(?==[^;\r\n]*)", metadata, re.MULTILINE)
    version = _version(torch)
    if line is None or version is None:
        return None
    try:
        (pin, *_) = Requirement(line[1]).specifier
        wanted = Version(pin.version)
    except (InvalidRequirement, InvalidVersion):
        return None
    if wanted.release == version.release:
        return None
    # Patch releases of one series mostly work together.
    severity = Severity.WARNING if wanted.release[:2] == version.release[:2] else Severity.ERROR
    message = f"is made for torch {wanted}, and this is {torch}."
    return Finding(Code.PACKAGE_MISMATCH, severity, source.owner, message)


def _lacks_symbols(source: Candidate, seen: Observed) -> bool:
    """Other than those that any CPU build of torch lacks."""
    own = (binary for binary in seen.extensions if binary.source.owner == source.owner)
    return any(b"cuda" not in name.lower() for binary in own for name in binary.missing_symbols)


def _signs(faults: list[Fault]) -> list[Fault]:
    errors = [fault for fault in faults if fault.finding.is_error]
    by_code = ([fault for fault in errors if fault.finding.code is code] for code in _SIGNS)
    return next(filter(None, by_code), [])


def mismatch(source: Candidate, faults: list[Fault], seen: Observed) -> Finding | None:
    """The one finding, if the package that `source` belongs to was built for another torch."""
    torch = seen.python.torch
    if torch is None or source.package is None:
        return None
    unmet, signs = _unmet(source, torch, seen), _signs(faults)
    cure = fix(source.package, seen)
    if not signs:
        return replace(unmet, fix=cure) if unmet else None

    finding = as_one(signs)
    if torch.cuda is None and seen.machine.gpus and not source.archive:
        cure = torch_fit.fix(seen.python, seen.machine)  # It replaces this package too.
    if unmet:
        code = Code.TORCH_ABI if _lacks_symbols(source, seen) else finding.code
        start = f"{signs[0].source.path.name}: " if len(signs) == 1 else ""
        finding = Finding.error(code, source.owner, f"{unmet.message} {start}{finding.message}")
    return replace(finding, fix=cure, cure=Cure.NONE)


def without_rebuild(fault: Fault, seen: Observed) -> Fault:
    """A published build covers the GPUs that its torch covers."""
    finding = fault.finding
    if finding.code not in (Code.ARCH_MISSING, Code.PTX_TOO_NEW, Code.DRIVER) or not finding.fix:
        return fault
    of_torch = [found for found in torch_fit.judge(seen.python, seen.machine) if found.is_error]
    if of_torch and finding.is_error and seen.tools:
        return replace(fault, finding=of_torch[0])  # The report has that one already.
    cure = of_torch[0].fix if of_torch else fix(fault.source.package or "", seen)
    return replace(fault, finding=replace(finding, fix=cure, cure=Cure.NONE))
