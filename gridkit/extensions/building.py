"""From a target to a wheel: get the sources, repair them, build, and try again while that helps."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gridkit.errors import Finding
from gridkit.extensions import requirements, sources
from gridkit.extensions.hook.request import Request
from gridkit.extensions.order import Order
from gridkit.extensions.pip import Annex, Pip
from gridkit.extensions.repair import Repair
from gridkit.extensions.repairs import SourceRepairs
from gridkit.extensions.settings import Setup
from gridkit.extensions.workspace import Workspace
from gridkit.toolchain.arch import format_list


@dataclass
class Built:
    wheel: Path | None = None
    copy: Path | None = None  # None if the target was a wheel already, or could not be had.
    repairs: list[Repair] = field(default_factory=list)
    patch: bytes = b""
    obstacles: list[Finding] = field(default_factory=list)  # What no repair can safely mend.
    failure: str = ""  # The last attempt's output, with places in the user's own files.


class Builder:
    def __init__(self, order: Order, setup: Setup, workspace: Workspace, pip: Pip) -> None:
        self.order, self.setup, self.workspace, self.pip = order, setup, workspace, pip
        self.tools = Annex(pip.scratch / "tools")
        self.env = self.tools.added_to({**os.environ, **setup.variables})
        self.provided: list[str] = []

    def build(self) -> Built:
        if missing := requirements.tools(self.env["PATH"]):
            self.pip.provide("fetching build tools", missing, self.tools)
        project = sources.local_project(self.order.target)
        if project is None:
            wheel, project = self._download()
            if project is None:
                return Built(wheel)
        copy = sources.private_copy(project, self.workspace.sources)
        request = Request(
            arch_list=format_list(self.setup.plan.targets),
            repair=self.order.repair,
            objects=str(self.workspace.objects),
            overlay=str(self.workspace.overlay),
            repairs_file=str(self.pip.scratch / "repairs.jsonl"),
        )
        if not self.order.repair:
            return Built(self._attempt("building", copy, request), copy)
        return self._build_with_repairs(project, copy, request)

    def _download(self) -> tuple[Path | None, Path | None]:
        """A wheel, or the folder of a project. pip knows every kind of URL and archive."""
        folder = self.pip.scratch / "download"
        folder.mkdir()
        request = Request(find_project_in=str(folder))
        env = self.env | request.variables(self.env) | {"TMPDIR": str(folder)}
        wheel = self.pip.build("getting the sources", self.order.target, env, "--no-clean")
        if not request.project_note.exists():
            return wheel, None
        return None, Path(os.fsdecode(request.project_note.read_bytes()))

    def _attempt(self, step: str, copy: Path, request: Request) -> Path | None:
        self.workspace.restore_dates()
        return self.pip.build(step, str(copy), self.env | request.variables(self.env))

    def _provide(self, wanted: Sequence[str]) -> bool:
        """Whether the build now has more than it had."""
        new = [requirement for requirement in wanted if requirement not in self.provided]
        if not new or not self.pip.provide(f"fetching {', '.join(new)}", new, self.tools):
            return False
        self.provided += new
        return True

    def _build_with_repairs(self, project: Path, copy: Path, request: Request) -> Built:
        declared = requirements.declared(copy)
        if declared and not self._provide(declared):
            return Built(copy=copy)
        mender = SourceRepairs(copy, self.workspace.overlay, self.setup)
        repairs = mender.before_compiling()
        step, obstacles, failure = "building", [], ""
        while (wheel := self._attempt(step, copy, request)) is None:
            output = self.pip.last_output
            if more := mender.after_failure(output):
                repairs += more
                step = f"building again, after repairing {', '.join(r.name for r in more)}"
            elif self._provide(requirements.shown_by(output, copy)):
                step = "building again"
            else:
                obstacles = mender.obstacles(output)
                failure = mender.in_the_original(output, project.resolve())
                break
        fetched = [requirements.repair(self.provided)] if self.provided else []
        repairs = [*fetched, *request.told(), *repairs]
        return Built(wheel, copy, repairs, mender.patch(), obstacles, failure)
