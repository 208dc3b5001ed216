"""What the user asks of `gridkit install`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Order:
    target: str  # A folder, an archive, a URL or a requirement.
    pip_arguments: tuple[str, ...] = ()
    repair: bool = True
    check_packages: bool = True  # Whether the Python half must import too.
    wheel_dir: Path | None = None
