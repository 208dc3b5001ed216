"""What the user asks of `gridkit install`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Order:
    target: str  # A folder, an archive, a URL or a requirement.
    pip_arguments: tuple[str, ...] = ()
    repair: bool = True
    check_packages: bool = True  # Whether the Python half must import too.
    allow_partial: bool = False  # Whether the build may leave extensions out.
    wheel_dir: Path | None = None
    # Only a rebuild gives these.
    switches: Mapping[str, str] = field(default_factory=dict)  # The environment overrules them.
    fingerprint: str = ""  # What a download must still be.
