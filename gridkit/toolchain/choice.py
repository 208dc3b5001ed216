"""Chooses the toolkit, and with it the architectures. A pure function of the facts.

The two are chosen together, because each toolkit builds only a range of architectures.

A toolkit is usable if it compiles with some host compiler, can build code for every wanted GPU,
makes binaries that the driver runs, and matches torch's CUDA where the binary links torch. Each
installed toolkit is tried against these needs by `targets.fit`, and `_rank` orders the usable ones.
If none is usable, `fetchable` looks for a compiler that makes one so, and then for a release that
can be fetched. If that fails too, the choice holds the obstacles, and the last says what to do.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gridkit.base.findings import Code, Finding, Severity, UsageError
from gridkit.system.binary import coverage
from gridkit.system.machine import releases
from gridkit.system.machine.arch import Target, invalid_entry
from gridkit.system.machine.releases import FIRST_ON_PYPI, OLDEST_SUPPORTED, RELEASES, Release
from gridkit.toolchain import fetchable
from gridkit.toolchain.compilers import OLDEST_GCC
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.fetchable import has_host
from gridkit.toolchain.parts import Gcc, Part
from gridkit.toolchain.targets import Fit, fit, wished_for
from gridkit.toolchain.toolkits import Toolkit

_OR_CPU = "or set GRIDKIT_CUDA=0 to build for the CPU only"
NO_COMPILER = f"no g++ {OLDEST_GCC} or later and no clang++ was found."
_FORCED = "GRIDKIT_FETCH=1 is set."


class Need(NamedTuple):
    part: Part
    why: str  # It follows "because".

    @property
    def note(self) -> Finding:
        message = f"a build takes it from gridkit's cache or {self.part.source}, because {self.why}"
        return Finding.note(Code.HOST_TOOLCHAIN, str(self.part), message)


@dataclass(frozen=True)
class Choice:
    """One of `toolkit`, `fetch` and `problems` is set. The list is given in every case."""

    reasons: dict[Target, str]
    toolkit: Toolkit | None = None
    fetch: tuple[Need, ...] = ()
    notices: tuple[Finding, ...] = ()
    problems: tuple[Finding, ...] = ()


def _fit_installed(facts: Facts, toolkit: Toolkit) -> Fit:
    if toolkit.problem:
        problem = toolkit.problem + "."
    elif toolkit.version < OLDEST_SUPPORTED:
        problem = f"gridkit needs CUDA {OLDEST_SUPPORTED} or later."
    else:
        return fit(facts, toolkit)
    return Fit({}, obstacles=(Finding.error(Code.HOST_TOOLCHAIN, str(toolkit), problem),))


class _Rank(NamedTuple):
    """What counts against a usable toolkit, the most serious first. The least one is taken."""

    driver_cannot_run_it: bool  # Possible only in a build for another machine.
    gpus_without_own_cubin: int
    driver_cannot_read_its_ptx: bool


def _rank(facts: Facts, toolkit: Toolkit, fitted: Fit) -> _Rank:
    supported = facts.machine.cuda
    return _Rank(
        driver_cannot_run_it=supported is not None and supported.major < toolkit.version.major,
        gpus_without_own_cubin=len(fitted.notices),
        driver_cannot_read_its_ptx=supported is not None and supported < toolkit.version,
    )


def _best(facts: Facts, candidates: tuple[Toolkit, ...]) -> Choice | None:
    fits = {toolkit: _fit_installed(facts, toolkit) for toolkit in candidates}
    usable = [toolkit for toolkit in candidates if not fits[toolkit].obstacles]
    if not usable:
        return None
    best = min(usable, key=lambda toolkit: _rank(facts, toolkit, fits[toolkit]))
    otherwise = "set CUDA_HOME to an older toolkit if the GPU machines have this driver too."
    too_old = coverage.judge_runtime(best.version, facts.machine, str(best), otherwise)
    warnings = [replace(finding, severity=Severity.WARNING) for finding in too_old]
    return Choice(fits[best].reasons, best, notices=(*fits[best].notices, *warnings))


def _releases_that_fit(facts: Facts) -> list[Release]:
    """Best first: with the fewest stand-ins, then the oldest, whose PTX most drivers read."""
    fits = {release: fit(facts, release) for release in RELEASES}
    usable = [release for release in RELEASES if not fits[release].obstacles]
    return sorted(usable, key=lambda release: len(fits[release].notices))


def _need(facts: Facts, part: Part, causes: list[Finding]) -> Need:
    if facts.settings.fetch:
        return Need(part, _FORCED)
    if isinstance(part, Gcc) and not facts.host_compilers:
        return Need(part, NO_COMPILER)
    if isinstance(part, Gcc):
        return Need(part, f"nvcc works with none of: {', '.join(map(str, facts.host_compilers))}.")
    if not facts.toolkits:
        return Need(part, "no CUDA toolkit was found.")
    reasons = " ".join(f"{cause.subject}: {cause.message}" for cause in causes)
    return Need(part, f"no installed toolkit fits. {reasons}")


def _by_fetching(facts: Facts) -> Choice | None:
    candidates = _candidates(facts)
    causes = _why_none_is_usable(facts, candidates)
    for toolkit in candidates:
        if gcc := fetchable.compiler_for(facts, toolkit):
            fitted = fit(facts, toolkit)
            return Choice(
                fitted.reasons, fetch=(_need(facts, gcc, causes),), notices=fitted.notices
            )
    if _may_fetch(facts) and (found := fetchable.toolchain(facts)):
        release, wanted = found
        fitted = fit(facts, release)
        fetch = tuple(_need(facts, part, causes) for part in wanted)
        return Choice(fitted.reasons, fetch=fetch, notices=fitted.notices)
    return None


def _install_gcc(newest: int) -> str:
    return f"sudo apt install g++-{newest} && export CUDAHOSTCXX=g++-{newest}"


def _remedy(facts: Facts, candidates: tuple[Toolkit, ...]) -> str:
    if facts.settings.cuda_home:
        if other := _best(facts, facts.toolkits):
            return f"Run `unset CUDA_HOME`, and gridkit takes {other.toolkit}."
        settings = replace(facts.settings, cuda_home=None)
        if unset := _by_fetching(replace(facts, settings=settings, named_toolkit=None)):
            return f"Run `unset CUDA_HOME`, and gridkit fetches {unset.fetch[-1].part}."
    if facts.settings.names_host_compiler:
        settings = replace(facts.settings, names_host_compiler=False)
        if unset := _by_fetching(replace(facts, settings=settings)):
            return f"Run `unset CUDAHOSTCXX`, and gridkit finds or fetches {unset.fetch[0].part}."
    for toolkit in candidates:
        only_the_host = toolkit.archs and not fit(facts, toolkit).obstacles
        if only_the_host and toolkit.newest_gcc and not has_host(facts, toolkit.newest_gcc):
            return f"Install a compiler that it accepts: {_install_gcc(toolkit.newest_gcc)}"
    if fitting := _releases_that_fit(facts):
        # The newest one accepts the most compilers and C libraries.
        least = len(fit(facts, fitting[0]).notices)
        best = [release for release in fitting if len(fit(facts, release).notices) == least][-1]
        steps = releases.how_to_get(best.version)
        if not has_host(facts, best.newest_gcc):
            steps += f" && {_install_gcc(best.newest_gcc)}"
        return f"Get CUDA {best.version}: {steps}"
    if any_driver := _releases_that_fit(replace(facts, machine=replace(facts.machine, cuda=None))):
        needed = releases.driver_for_ptx(any_driver[0].version)
        return f"Upgrade the NVIDIA driver to {needed} or later."
    if facts.runtime and _releases_that_fit(replace(facts, runtime=None)):
        return f"CUDA {facts.runtime.major} cannot build these. Install a torch for another CUDA."
    return "No CUDA release builds all of these. Set TORCH_CUDA_ARCH_LIST to some of them."


def _refuse_impossible(facts: Facts, candidates: tuple[Toolkit, ...]) -> None:
    known = releases.KNOWN_ARCHS.union(*(toolkit.archs for toolkit in candidates))
    request = facts.settings.request
    listed = [target.arch for target in request.expand(known)] if request else []
    for arch in listed:
        if arch.base not in known:
            why = f"(sm_{arch.number}) is not an architecture of any CUDA release"
            raise UsageError(invalid_entry(str(arch), why))
        if arch.suffix == "f" and arch.base in listed:
            why = f"covers {arch.base}, and nvcc cannot put both into one binary"
            raise UsageError(invalid_entry(str(arch), why))


def _candidates(facts: Facts) -> tuple[Toolkit, ...]:
    """CUDA_HOME is a decision: gridkit does not take another toolkit behind the user's back."""
    if facts.named_toolkit:
        return (facts.named_toolkit,)
    return () if facts.settings.cuda_home else facts.toolkits


def _why_none_is_usable(facts: Facts, candidates: tuple[Toolkit, ...]) -> list[Finding]:
    if candidates:
        fits = [_fit_installed(facts, toolkit) for toolkit in candidates]
        return [obstacle for fitted in fits for obstacle in fitted.obstacles]
    if home := facts.settings.cuda_home:
        return [Finding.error(Code.HOST_TOOLCHAIN, "CUDA_HOME", f"{home} has no bin/nvcc.")]
    return [Finding.error(Code.HOST_TOOLCHAIN, "nvcc", "no CUDA toolkit was found.")]


def _may_fetch(facts: Facts) -> bool:
    """A CUDA_HOME without nvcc is a leftover, not a decision, if there is no toolkit to name."""
    if facts.named_toolkit:
        return False
    return not (facts.settings.cuda_home and facts.toolkits)


def _if_fetching_were_allowed(facts: Facts) -> str | None:
    allowed = replace(facts.settings, fetch=None)
    options = {
        "GRIDKIT_FETCH": replace(facts, settings=allowed),
        "GRIDKIT_FETCH CUDA_HOME": replace(
            facts, settings=replace(allowed, cuda_home=None), named_toolkit=None
        ),
    }
    for variables, without_them in options.items():
        has_its_own = _best(without_them, _candidates(without_them))
        if not has_its_own and (choice := _by_fetching(without_them)):
            wanted = " and ".join(str(need.part) for need in choice.fetch)
            return f"Run `unset {variables}`, and gridkit fetches {wanted}."
    return None


def _failure(facts: Facts, candidates: tuple[Toolkit, ...], causes: list[Finding]) -> Choice:
    fix = _remedy(facts, candidates)
    if facts.settings.fetch is False and (fetching := _if_fetching_were_allowed(facts)):
        fix = f"{fetching} Or by hand: {fix}"
    # Only gridkit's own install can leave CUDA out, and only if CUDA was not demanded.
    if facts.runtime is None and not facts.settings.cuda:
        fix += f" ({_OR_CPU})"
    problems = [replace(cause, fix="") for cause in causes[:-1]]
    problems.append(replace(causes[-1], fix=fix))
    # `gridkit arch` prints a list even where nothing can be built.
    usual = next(release for release in RELEASES if release.version == FIRST_ON_PYPI)
    return Choice(wished_for(facts, usual.archs), problems=tuple(problems))


def choose(facts: Facts) -> Choice:
    candidates = _candidates(facts)
    _refuse_impossible(facts, candidates)
    if choice := _best(facts, candidates) or _by_fetching(facts):
        return choice
    return _failure(facts, candidates, _why_none_is_usable(facts, candidates))


def wants_cuda(facts: Facts) -> bool:
    settings = facts.settings
    if settings.cuda is not None:
        return settings.cuda
    has_means = facts.machine.gpus or facts.named_toolkit or facts.toolkits or settings.fetch
    return bool(settings.request or has_means)


def needs(facts: Facts) -> tuple[Need, ...]:
    """What a build must fetch, in order. Nothing if it would fail all the same."""
    choice = choose(facts) if wants_cuda(facts) else Choice({})
    if choice.problems:
        return ()
    brings_compiler = any(isinstance(need.part, Gcc) for need in choice.fetch)
    if facts.compiler or brings_compiler or not fetchable.is_within_reach(facts, Gcc()):
        return choice.fetch
    return (Need(Gcc(), _FORCED if facts.settings.fetch else NO_COMPILER), *choice.fetch)
