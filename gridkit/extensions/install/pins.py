"""Sets aside the requirements that would change the user's torch."""

import importlib.metadata
import re
from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gridkit.base.findings import Code, Finding
from gridkit.system.python import torch_wheels

_PART_OF_TORCH = re.compile(
    r"(py)?torch|(pytorch-)?triton|nvidia-(cu\w+|nccl|nvjitlink|nvtx)(-\w+)*"
)
_FOR_ONE_TORCH = {*torch_wheels.COMPANIONS, "xformers"}  # Each release takes only one.


def _without_options(line: str) -> str:
    """Those of pip, such as its hashes."""
    return re.split(r"\s+-(?:-|[a-z]\s)", line)[0]


def parsed(line: str) -> Requirement:
    return Requirement(_without_options(line))


def is_met(requirement: Requirement) -> bool:
    found = next(iter(importlib.metadata.distributions(name=requirement.name)), None)
    if found is None or requirement.url:
        return False
    return requirement.specifier.contains(found.version, prereleases=True)


def without(lines: Iterable[str], subject: str) -> tuple[list[str], list[Finding]]:
    """What is left for pip, and a note of what is not."""
    kept, set_aside = [], []
    for line in lines:
        requirement = parsed(line)
        name, is_pinned = (
            canonicalize_name(requirement.name),
            requirement.specifier or requirement.url,
        )
        if not (_PART_OF_TORCH.fullmatch(name) or name in _FOR_ONE_TORCH):
            kept.append(line)
        elif not is_met(requirement):
            set_aside += [_without_options(line)] if is_pinned or name == "pytorch" else []
            # By its name alone, pip takes the release that goes with this torch.
            kept += [name] if name != "pytorch" and not is_met(Requirement(name)) else []
    if not set_aside:
        return kept, []
    message = f"these pins were set aside, as your torch never changes: {', '.join(set_aside)}."
    return kept, [Finding.warning(Code.PACKAGE_MISMATCH, subject, message)]
