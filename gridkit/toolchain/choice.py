"""Chooses the toolkit, and with it the architectures. A pure function of the facts."""

from dataclasses import dataclass, replace

from gridkit.errors import Code, Finding, Severity, UsageError
from gridkit.toolchain import coverage, releases, toolkits
from gridkit.toolchain.arch import Target, invalid_entry
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.releases import FIRST_ON_PYPI, OLDEST_SUPPORTED, RELEASES, Release
from gridkit.toolchain.targets import Fit, fit, wished_for
from gridkit.toolchain.toolkits import Toolkit

_OR_CPU = "or set GRIDKIT_CUDA=0 to build for the CPU only"


@dataclass(frozen=True)
class Choice:
    """One of `toolkit`, `from_pypi` and `problems` is set. The list is given in every case."""

    reasons: dict[Target, str]
    toolkit: Toolkit | None = None
    from_pypi: Release | None = None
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


def _best(facts: Facts, candidates: tuple[Toolkit, ...]) -> Choice | None:
    driver = facts.machine.cuda

    def rank(pair: tuple[Toolkit, Fit]) -> tuple[bool, int, bool]:
        version = pair[0].version
        runs, reads_ptx = (
            not driver or driver.major >= version.major,
            not driver or driver >= version,
        )
        return not runs, len(pair[1].notices), not reads_ptx

    fits = [(toolkit, _fit_installed(facts, toolkit)) for toolkit in candidates]
    usable = [pair for pair in fits if not pair[1].obstacles]
    if not usable:
        return None
    toolkit, best = min(usable, key=rank)
    otherwise = "set CUDA_HOME to an older toolkit if the GPU machines have this driver too."
    too_old = coverage.judge_runtime(toolkit.version, facts.machine, str(toolkit), otherwise)
    warnings = (replace(finding, severity=Severity.WARNING) for finding in too_old)
    return Choice(best.reasons, toolkit, notices=(*best.notices, *warnings))


def _releases_that_fit(facts: Facts) -> list[Release]:
    """Best first: with the fewest stand-ins, then the oldest, whose PTX most drivers read."""
    fits = [(release, fit(facts, release)) for release in RELEASES]
    usable = [pair for pair in fits if not pair[1].obstacles]
    return [release for release, _ in sorted(usable, key=lambda pair: len(pair[1].notices))]


def _has_host(facts: Facts, newest_gcc: int | None) -> bool:
    return any(toolkits.accepts(newest_gcc, compiler) for compiler in facts.host_compilers)


def _from_pypi(facts: Facts) -> Choice | None:
    # A toolkit of the same version that failed here would only fail again.
    broken = {t.version for t in facts.toolkits if t.problem and "/nvidia/cu" in t.nvcc}
    for release in _releases_that_fit(facts):
        if release.version in broken:
            return None
        if release.version >= FIRST_ON_PYPI and _has_host(facts, release.newest_gcc):
            best = fit(facts, release)
            return Choice(best.reasons, from_pypi=release, notices=best.notices)
    return None


def _install_gcc(newest: int) -> str:
    return f"sudo apt install g++-{newest} && export CUDAHOSTCXX=g++-{newest}"


def _remedy(facts: Facts, candidates: tuple[Toolkit, ...]) -> str:
    if facts.settings.cuda_home:
        if other := _best(facts, facts.toolkits):
            return f"Run `unset CUDA_HOME`, and gridkit takes {other.toolkit}."
        if _from_pypi(facts):
            return "Run `unset CUDA_HOME`, and gridkit takes nvcc from PyPI."
    for toolkit in candidates:
        only_the_host = toolkit.archs and not fit(facts, toolkit).obstacles
        if only_the_host and toolkit.newest_gcc and not _has_host(facts, toolkit.newest_gcc):
            return f"Install a compiler that it accepts: {_install_gcc(toolkit.newest_gcc)}"
    if fitting := _releases_that_fit(facts):
        # The newest one accepts the most compilers and C libraries.
        least = len(fit(facts, fitting[0]).notices)
        best = [release for release in fitting if len(fit(facts, release).notices) == least][-1]
        steps = releases.how_to_get(best.version)
        if not _has_host(facts, best.newest_gcc):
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
    listed = (
        [t.arch for t in facts.settings.request.expand(known)] if facts.settings.request else []
    )
    for arch in listed:
        if arch.base not in known:
            why = f"(sm_{arch.number}) is not an architecture of any CUDA release"
            raise UsageError(invalid_entry(str(arch), why))
        if arch.suffix == "f" and arch.base in listed:
            why = f"covers {arch.base}, and nvcc cannot put both into one binary"
            raise UsageError(invalid_entry(str(arch), why))


def choose(facts: Facts) -> Choice:
    home, named = facts.settings.cuda_home, facts.named_toolkit
    # CUDA_HOME is a decision: gridkit does not take another toolkit behind the user's back.
    candidates = (named,) if named else () if home else facts.toolkits
    _refuse_impossible(facts, candidates)
    if choice := _best(facts, candidates):
        return choice

    causes = [o for toolkit in candidates for o in _fit_installed(facts, toolkit).obstacles]
    if home and not named:
        causes.append(Finding.error(Code.HOST_TOOLCHAIN, "CUDA_HOME", f"{home} has no bin/nvcc."))
    elif not candidates:
        causes.append(Finding.error(Code.HOST_TOOLCHAIN, "nvcc", "no CUDA toolkit was found."))
    if not (named or (home and facts.toolkits)) and (choice := _from_pypi(facts)):
        notes = (replace(cause, severity=Severity.NOTE, fix="") for cause in causes)
        return replace(choice, notices=(*choice.notices, *notes))

    wished = wished_for(facts, next(r.archs for r in RELEASES if r.version == FIRST_ON_PYPI))
    *others, last = (replace(cause, fix="") for cause in causes)
    last = replace(
        last, fix=_remedy(facts, candidates) + ("" if facts.runtime else f" ({_OR_CPU})")
    )
    return Choice(wished, problems=(*others, last))
