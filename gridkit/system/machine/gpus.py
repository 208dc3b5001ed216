"""The GPUs and the driver of a machine, this one or another."""

from dataclasses import dataclass
from typing import Any

from gridkit.base.findings import Finding
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.releases import Version


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Arch
    index: int | None = None  # CUDA's number for it. None: CUDA does not show it.
    uuid: str | None = None
    parent: str | None = None  # For a MIG slice, the UUID of the GPU that it is cut from.

    @property
    def physical_uuid(self) -> str | None:
        """The same for all the MIG slices of one GPU."""
        return self.parent or self.uuid

    def __str__(self) -> str:
        if self.index is None and not self.name:
            return f"the {self.capability} GPU"
        number = "" if self.index is None else f" {self.index}"
        details = f"{self.name}, {self.capability}" if self.name else self.capability
        return f"GPU{number} ({details})"


@dataclass(frozen=True)
class Machine:
    """A machine as CUDA sees it: its GPUs, and the driver that serves them."""

    gpus: tuple[Gpu, ...] = ()
    cuda: Version | None = None  # The newest CUDA that the driver supports.
    driver_version: str | None = None
    driver_library: str | None = None
    problem: Finding | None = None
    safe_to_load: bool = True  # False: the driver hung or crashed the process that asked it.

    @property
    def visible(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.index is not None)

    @property
    def kinds(self) -> list[Gpu]:
        """The first GPU of each capability."""
        return sorted(
            {g.capability: g for g in self.gpus[::-1]}.values(), key=lambda g: g.capability
        )

    @property
    def driver_name(self) -> str:
        if self.cuda is None:
            return "driver of unknown version" if self.driver_library else "no driver"
        if self.driver_version is None:
            return f"driver for CUDA {self.cuda}"
        return f"driver {self.driver_version} (CUDA {self.cuda})"

    def to_json(self) -> dict[str, Any]:
        """The `driver` and `gpus` fields of a report."""
        return {
            "driver": {
                "version": self.driver_version,
                "cuda": self.cuda and str(self.cuda),
                "library": self.driver_library,
            },
            "gpus": [
                {"name": g.name, "capability": str(g.capability), "index": g.index, "uuid": g.uuid}
                for g in self.gpus
            ],
        }
