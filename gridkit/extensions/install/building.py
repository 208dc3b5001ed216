"""From a target to a wheel: get the sources, repair them, build, and try again while that helps."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base import limits
from gridkit.base.findings import Finding
from gridkit.extensions.hook.request import Note, Request
from gridkit.extensions.install import downloads, fingerprint, requirements, sources, switches
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pip import Annex, Pip
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.install.workspace import Workspace
from gridkit.extensions.plan import Setup
from gridkit.extensions.repairs import log
from gridkit.extensions.repairs.repairing import SourceRepairs
from gridkit.extensions.repairs.source import Tree


@dataclass
class Built:
    """What the builder has got so far."""

    wheel: Path | None = None
    project: Path | None = None  # None if the target was a wheel already, or could not be had.
    copy: Path | None = None  # The project's private copy.
    build_script: str = ""  # The text of setup.py and its like.
    repairs: list[Repair] = field(default_factory=list)
    patch: bytes = b""
    obstacles: list[Finding] = field(default_factory=list)  # What no repair can safely mend.
    # What a failed build printed, with places in the user's own files. With a wheel, the project
    # has hidden the failure.
    failure: str = ""
    for_other_gpus: list[str] = field(default_factory=list)  # Extensions, by their own choice.
    switches: dict[str, str] = field(default_factory=dict)
    untried_switches: list[str] = field(default_factory=list)
    commit: str = ""
    fingerprint: str = ""
    other_inputs: dict[str, str] = field(default_factory=dict)  # With their fingerprints.


class Builder:
    def __init__(self, order: Order, setup: Setup, workspace: Workspace, pip: Pip) -> None:
        self.order, self.setup, self.workspace, self.pip = order, setup, workspace, pip
        self.tools = Annex(pip.scratch / "tools")
        self.users_env = {**order.switches, **os.environ}
        self.env = self.tools.added_to({**self.users_env, **setup.variables})
        self.provided: list[str] = []
        self.notes = pip.scratch / "notes.jsonl"
        self.request = replace(
            setup.request(order.repair),
            overlay=str(workspace.overlay),
            sources=str(workspace.sources.resolve()),
            objects=str(workspace.objects),
            notes_file=str(self.notes),
        )

    def get_sources(self) -> Built:
        missing = requirements.tools(self.env["PATH"])
        if missing and not self.pip.provide("fetching build tools", missing, self.tools):
            return Built(failure=self.pip.last_output)
        project, commit = sources.local_project(self.order.target), ""
        if project is None:
            wheel, project = self._download()
            if project is None:
                return Built(wheel, failure="" if wheel else self.pip.last_output)
            commit = downloads.commit(self.order.target, project)
        project, archive = project.resolve(), Path(os.path.expanduser(self.order.target))
        is_archive = os.path.isfile(archive) and archive.suffix not in (".py", ".toml")
        digest = fingerprint.of(archive if is_archive else project)
        downloads.check_unchanged(self.order, digest)
        return Built(project=project, commit=commit, fingerprint=digest)

    def build(self, built: Built, project: Path) -> None:
        built.copy = copy = sources.private_copy(project, self.workspace.sources)
        built.build_script = Tree(copy, self.workspace.sources).build_script
        mender = SourceRepairs(copy, self.workspace.overlay, self.setup)
        if self.order.repair:
            declared = requirements.declared(copy)
            if declared and not self._provide(declared):
                built.failure = self.pip.last_output
                return
            built.repairs = mender.before_compiling()
        step: str | None = "building"
        while step:
            built.wheel, output = self._attempt(step, copy)
            built.failure = mender.in_the_original(output, project)
            step = self._next_step(built, output, mender) if output else None
        built.patch = mender.patch()
        self._read_notes(built, project, copy)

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

    def _attempt(self, step: str, copy: Path) -> tuple[Path | None, str]:
        """The wheel, and the output if anything failed, which a setup.py may swallow."""
        self.workspace.restore_dates()
        self.notes.unlink(missing_ok=True)
        wheel = self.pip.build(step, str(copy), self.env | self.request.variables(self.env))
        output = self.pip.last_output
        has_failed = wheel is None or self.request.noted(Note.FAILED)
        if has_failed or log.errors(output, Tree(copy, self.workspace.sources)):
            return wheel, output or "pip printed nothing"
        return wheel, ""

    def _provide(self, wanted: Sequence[str]) -> bool:
        """Whether the build now has more than it had."""
        new = [requirement for requirement in wanted if requirement not in self.provided]
        if not new or not self.pip.provide(f"fetching {', '.join(new)}", new, self.tools):
            return False
        self.provided += new
        return True

    def _halve_jobs(self) -> bool:
        jobs = min([self.request.jobs, *self.request.noted(Note.JOBS)]) // 2
        if jobs:
            self.request = replace(self.request, jobs=jobs)
            self.env |= dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(jobs))
        return jobs > 0

    def _next_step(self, built: Built, output: str, mender: SourceRepairs) -> str | None:
        """Changes what may cure a failure, and says what. None if another attempt is pointless."""
        assert built.copy
        if limits.shows_a_kill(output):
            if self._halve_jobs():
                return f"a compiler was killed: building again with MAX_JOBS={self.request.jobs}"
            built.obstacles = [limits.KILLED_ALONE]
            return None
        if not self.order.repair:
            return None
        refusals = list(map(Finding.from_json, self.request.noted(Note.REFUSAL)))
        output = "\n".join(map(str, refusals)) or output
        if more := mender.after_failure(output):
            built.repairs += more
            return f"building again, after repairing {', '.join(r.name for r in more)}"
        if self._provide(requirements.shown_by(output, built.copy)):
            return "building again"
        if self.request.noted(Note.OVERRULED) and not refusals:
            self.request = replace(self.request, keep_architectures=True)
            return "building again, for the project's own architectures"
        built.obstacles = mender.obstacles(output) or refusals
        return None

    def _read_notes(self, built: Built, project: Path, copy: Path) -> None:
        fetched = [requirements.repair(self.provided)] if self.provided else []
        built.repairs = [*fetched, *self.request.told(), *built.repairs]
        built.for_other_gpus = self.request.noted(Note.FOR_OTHER_GPUS)
        asked_for = set(self.request.noted(Note.SWITCH))
        built.switches = switches.find(self.users_env, asked_for, built.build_script)
        built.untried_switches = switches.untried(self.env, asked_for, built.build_script)
        read = (os.path.relpath(path, copy.resolve()) for path in self.request.noted(Note.INPUT))
        others = fingerprint.other_inputs(project, read)
        built.other_inputs = {name: fingerprint.of(project / name) for name in others}
