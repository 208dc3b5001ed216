"""Several installs: they build side by side, and are installed in the order of their needs."""

import contextlib
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from packaging.utils import canonicalize_name, parse_wheel_filename

from gridkit.base.findings import Code, Finding, FindingError, Severity
from gridkit.extensions.install import failures, pins, replacing, wheels
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pip import Progress
from gridkit.extensions.install.pipeline import Job, Outcome
from gridkit.extensions.install.targets import Wanted
from gridkit.extensions.plan import Setup

_DECLARED_NAME = re.compile(r"""(?:setup\(|\[project\])\s*name\s*=\s*["']([\w.-]+)""")
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)")


def _name_of(job: Job) -> str:
    """Also where its build failed, so that a stranger's package of that name is not fetched."""
    if job.outcome.wheel:
        return parse_wheel_filename(job.outcome.wheel)[0]
    declared = _DECLARED_NAME.search(job.built.build_script)
    return canonicalize_name(declared[1]) if declared else ""


class _Cores:
    """A build that starts takes an even share of the compilers that are free."""

    def __init__(self, count: int, builds: int) -> None:
        self._free, self._waiting, self._lock = count, builds, threading.Lock()

    def build(self, job: Job) -> None:
        with self._lock:
            share = max(1, self._free // min(self._waiting, max(self._free, 1)))
            self._free, self._waiting = self._free - share, self._waiting - 1
        try:
            job.build(share)
        finally:
            with self._lock:
                self._free += share


class _Batch:
    def __init__(self, setup: Setup, progress: Progress, stack: contextlib.ExitStack) -> None:
        self._setup, self._progress, self._stack = setup, progress, stack
        self.jobs: dict[str, Job] = {}  # By their orders' identities.
        self._begun: list[Job] = []  # Those whose install has started or ended.

    def open(self, order: Order, labelled: bool = True) -> Job:
        def progress(step: str, done: int, total: int) -> None:
            self._progress(f"{order.label}: {step}" if labelled else step, done, total)

        self.jobs[order.identity] = job = Job(order, self._setup, progress, self._stack)
        return job

    def build(self, orders: Sequence[Order]) -> list[Job]:
        # In one order, so that two such commands cannot each hold what the other waits for.
        for order in sorted(orders, key=lambda order: order.identity):
            self.open(order, labelled=len(orders) > 1 or bool(self.jobs))
        jobs = [self.jobs[order.identity] for order in orders]
        ready = [job for job in jobs if not job.outcome.has_failed]
        with ThreadPoolExecutor(self._setup.jobs) as pool:
            try:
                list(pool.map(_Cores(self._setup.jobs, len(ready)).build, ready))
            except BaseException:
                for job in jobs:
                    job.pip.cancel()
                raise
        return jobs

    def finish(self, job: Job) -> None:
        """After those whose modules it imports, whether or not it declares them."""
        if (
            job in self._begun
            or not job.built.wheel
            or job.outcome.has_failed
            or job.is_left_to_pip
        ):
            return
        twins = [each for each in self._begun if _name_of(each) == _name_of(job)]
        self._begun.append(job)
        if twin := next((each for each in twins if each.outcome.installed), None):
            job.outcome.findings.append(_same_name(job, twin))
            return
        if any(other.pip.was_interrupted for other in self.jobs.values()):
            message, fix = "Ctrl-C came before its turn.", "Run the command again."
            job.outcome.findings.append(Finding.error(Code.STOPPED, job.order.target, message, fix))
            return
        imported = wheels.imports(job.built.wheel)
        for other in list(self.jobs.values()):
            is_twin = _name_of(other) == _name_of(job)
            if other.built.wheel and not is_twin and imported & wheels.top_names(other.built.wheel):
                self.finish(other)
        job.finish(self)

    def retry_for_missing_modules(self, jobs: list[Job]) -> None:
        """A setup.py may import what another of them has only just installed."""
        waiting = [job for job in jobs if not job.built.wheel]
        while job := next(filter(self._lacked_what_is_there, waiting), None):
            waiting.remove(job)
            job.build_anew()
            self.finish(job)

    def _lacked_what_is_there(self, job: Job) -> bool:
        lacked = _MISSING_MODULE.findall(job.built.failure)[-1:]
        return bool(lacked) and replacing.is_importable(lacked[0], self._setup)

    def _install_source(self, target: str, parent: Job) -> bool:
        """Whether it is an extension, and now installed. Raises FindingError if it fails."""
        inherited = replace(parent.order, target=target, extras=(), switches={}, fingerprint="")
        order = replace(inherited, editable=False, is_optional=False, only_if_extension=True)
        job = self.jobs.get(order.identity) or self.build([order])[0]
        return not job.is_left_to_pip and self._await(job, target)

    def _await(self, job: Job, line: str) -> bool:
        self.finish(job)
        if job.outcome.has_failed:
            message = "is needed, and could not be installed."
            fix = "Mend its own errors. To do without any dependencies, add: -- --no-deps"
            raise FindingError(Finding.error(Code.NOT_INSTALLED, line, message, fix))
        return True

    def _is_settled(self, line: str, job: Job) -> bool:
        """By one of this command's projects, or by an extension that its URL names."""
        requirement = pins.parsed(line)
        name = canonicalize_name(requirement.name)
        for other in self.jobs.values():
            if _name_of(other) == name and not other.is_left_to_pip:
                return self._await(other, line)
        if not requirement.url or " --hash" in line:
            return False
        is_there = replacing.is_installed_from(name, requirement.url, self._setup)
        return is_there or self._install_source(f"{name} @ {requirement.url}", job)

    def build_extensions_among(
        self, lines: list[str], job: Job, goes_on: bool = False
    ) -> list[str]:
        """Returns the rest, which pip can install as it would. `goes_on` after one that fails."""
        lines, set_aside = pins.without(lines, job.outcome.wheel or "the requirements")
        job.outcome.findings += set_aside
        rest = []
        for line in lines:
            with contextlib.suppress(FindingError) if goes_on else contextlib.nullcontext():
                rest += [] if self._is_settled(line, job) else [line]
        # pip would build a source package apart from the user's torch.
        asked = {line: pins.parsed(line) for line in rest if " --hash" not in line}
        asked = {line: r for line, r in asked.items() if not (r.url or pins.is_met(r))}
        while asked and (name := job.pip.first_without_wheel(list(asked))):
            line = next((k for k, r in asked.items() if canonicalize_name(r.name) == name), "")
            if not line:
                break
            requirement = asked.pop(line)
            rest.remove(line)
            with contextlib.suppress(FindingError) if goes_on else contextlib.nullcontext():
                if not self._install_source(f"{requirement.name}{requirement.specifier}", job):
                    rest.append(line)
        return rest

    def install_plain(self, lines: list[str], job: Job) -> None:
        """A dependency of theirs may be an extension, which shows as pip fails to build it."""
        tried = set()
        while lines and not job.pip.install_requirements(lines):
            output = job.pip.last_output
            culprit = re.findall(r"(?m)^Collecting (\S+)", output)[-1:]
            is_new = culprit and culprit[0] not in tried and "No module named 'torch'" in output
            if not (is_new and self._install_source(culprit[0], job)):
                causes = failures.causes(output, self._setup)
                raise FindingError(*(_of_a_dependency(culprit, output) or causes))
            tried.add(culprit[0])

    def install_listed(self, wanted: Wanted, left_to_pip: list[str]) -> None:
        """The named packages of the lists, as one row."""
        arguments = (*wanted.template.pip_arguments, *wanted.options)
        job = self.open(replace(wanted.template, target="requirements", pip_arguments=arguments))
        lines = self.build_extensions_among(wanted.named, job, goes_on=True) + left_to_pip
        try:
            self.install_plain(lines, job)
        except FindingError as error:
            job.outcome.findings += error.findings if len(lines) == 1 else ()
            for line in lines if len(lines) > 1 else ():  # One old pin must not stop the rest.
                try:
                    self.install_plain([line], job)
                except FindingError as its:
                    job.outcome.findings += (replace(f, subject=line) for f in its.findings)
        job.outcome.installed = not job.outcome.has_failed


def _of_a_dependency(last_collected: list[str], output: str) -> list[Finding]:
    """Old projects pin releases that no longer build, which says nothing of their extensions."""
    unbuilt = re.findall(r"Failed to build '?([\w.-]+)", output)
    lacking = re.findall(r"No matching distribution found for (\S+)", output)
    names = lacking or [name for name in unbuilt if name not in ("one", "installable")]
    names = names or (last_collected if "subprocess-exited-with-error" in output else [])
    message = "pip cannot get or build this dependency for this Python."
    fix = "Add `-- --no-deps`, and install with pip a release of it that works, and the others."
    return [Finding.error(Code.PACKAGE_MISMATCH, name, message, fix) for name in names[:1]]


def _same_name(job: Job, twin: Job) -> Finding:
    message = f"it builds {_name_of(job)}, as {twin.order.target} does, which was installed."
    fix = "An environment holds one package of a name. To take this one, install it alone."
    return Finding.error(Code.PACKAGE_MISMATCH, job.order.target, message, fix)


def _as_reported(job: Job) -> Outcome:
    """What was only a guess at an extension, and could not be had, is no failure."""
    if job.order.is_optional and job.built.project is None and job.outcome.has_failed:
        findings = job.outcome.findings
        message = "could not be fetched, so whether it is an extension is not known."
        job.outcome.findings = [
            Finding.warning(Code.NOT_INSTALLED, job.order.target, message),
            *(replace(finding, severity=Severity.WARNING) for finding in findings),
        ]
    return job.outcome


def install(wanted: Wanted, setup: Setup, progress: Progress) -> list[Outcome]:
    """The orders' outcomes come first, and then those of what they needed."""
    with contextlib.ExitStack() as stack:
        batch = _Batch(setup, progress, stack)
        jobs = batch.build(wanted.orders)
        plain = [j.order.target for j in jobs if j.is_left_to_pip and not j.order.is_optional]
        if wanted.named or plain:
            batch.install_listed(wanted, plain)
        for job in jobs:
            batch.finish(job)
        batch.retry_for_missing_modules(jobs)
        every = [*jobs, *(job for job in batch.jobs.values() if job not in jobs)]
        return [_as_reported(job) for job in every if not job.is_left_to_pip]
