"""From a target to a wheel: get the sources, repair them, build, and try again while that helps."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base import limits
from gridkit.base.findings import Code, Finding
from gridkit.extensions.hook.request import Note, Request
from gridkit.extensions.install import (
    cache_key,
    cmake,
    downloads,
    fingerprint,
    requirements,
    sources,
    submodules,
    switches,
    wheel_cache,
)
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pip import Annex, Pip
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.install.wheel_cache import Told
from gridkit.extensions.install.workspace import Workspace
from gridkit.extensions.plan import Setup
from gridkit.extensions.repairs import log
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.repairing import SourceRepairs
from gridkit.extensions.repairs.source import Tree
from gridkit.system.python import projects


@dataclass
class Built:
    """What the builder has got so far."""

    wheel: Path | None = None
    project: Path | None = None  # None if the target was a wheel already, or could not be had.
    is_from_cache: bool = False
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

    def build(self, built: Built, project: Path, use_cache: bool) -> None:
        built.copy = copy = sources.private_copy(project, self.workspace.sources)
        fetched = submodules.fetch_needed(project, copy)
        built.build_script = Tree(copy, self.workspace.sources).build_script
        self._observer = cache_key.Observer(project, self.setup, self.users_env)
        self._key = cache_key.key(project, copy, self.order, self.setup, self.users_env, fetched)
        found = wheel_cache.find(self._key, self._observer, self.pip.scratch) if use_cache else None
        if found:
            built.wheel, self._told = found
            built.is_from_cache = True
        else:
            built.repairs = fetched
            self._compile(built, project, copy)
            self._told = self._read_notes(built, copy)
        told = self._told
        built.repairs, built.patch = told.repairs, told.patch
        built.for_other_gpus = told.for_other_gpus
        built.switches = switches.find(self.users_env, told.asked_for, built.build_script)
        built.untried_switches = switches.untried(self.env, told.asked_for, built.build_script)
        others = fingerprint.other_inputs(project, told.read)
        built.other_inputs = {name: fingerprint.of(project / name) for name in others}

    def keep(self, built: Built, unpacked: Path) -> list[Finding]:
        """In the cache, if the build was whole and all that it read is known."""
        inputs = self.request.noted(Note.INPUT)
        if built.is_from_cache or built.failure or not (built.wheel and built.copy and inputs):
            return []
        if doubts := self.request.noted(Note.DOUBT):
            self.pip.log.write(f"The wheel is not cached, as {doubts[0]}.\n")
            return []
        read = [*inputs, *self.request.noted(Note.OPENED)]
        places = built.copy.resolve(), self.workspace.sources.resolve()
        variables = [*self._told.asked_for, *self.request.noted(Note.VARIABLE)]
        facts = self._observer.facts(built.build_script, variables, read, *places)
        facts += self._observer.of_search_path(self.request.noted(Note.SEARCHED), *places)
        facts += ["environment"] * cache_key.names_this_environment(unpacked)
        try:
            observed = {fact: self._observer.observe(fact) for fact in facts}
            wheel_cache.keep(self._key, observed, built.wheel, self._told)
        except OSError as error:
            message = f"the wheel could not be kept there: {error.strerror}."
            return [Finding.note(Code.BUILD_PROCESS, "the cache", message)]
        return []

    def _compile(self, built: Built, project: Path, copy: Path) -> None:
        mender = SourceRepairs(copy, self.workspace.overlay, Installed.of(self.setup))
        wanted = requirements.declared(copy) if self.order.repair else []
        if projects.uses_cmake(copy):
            wanted += [] if shutil.which("cmake", path=self.env["PATH"]) else ["cmake"]
            overlay = self.workspace.overlay
            self.env |= cmake.variables(self.setup, self.env, overlay, self.order.repair)
        if wanted and not self._provide(wanted):
            built.failure = self.pip.last_output
            return
        if self.order.repair:
            built.repairs += mender.before_compiling()
        step: str | None = "building"
        while step:
            built.wheel, output = self._attempt(step, copy)
            built.failure = mender.in_the_original(output, project)
            step = self._next_step(built, output, mender) if output else None
        built.patch = mender.patch()

    def _download(self) -> tuple[Path | None, Path | None]:
        """A wheel, or the folder of a project. pip knows every kind of URL and archive."""
        folder = Path(tempfile.mkdtemp(prefix="download-", dir=self.pip.scratch))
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

    def _read_notes(self, built: Built, copy: Path) -> Told:
        fetched = [requirements.repair(self.provided)] if self.provided else []
        root = self.workspace.sources.resolve()
        near = (path for path in self.request.noted(Note.INPUT) if Path(path).is_relative_to(root))
        return Told(
            repairs=[*fetched, *self.request.told(), *built.repairs],
            patch=built.patch,
            for_other_gpus=self.request.noted(Note.FOR_OTHER_GPUS),
            asked_for=sorted(set(self.request.noted(Note.SWITCH))),
            read=sorted({os.path.relpath(path, copy.resolve()) for path in near}),
        )
