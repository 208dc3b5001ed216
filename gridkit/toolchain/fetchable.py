"""Which toolkit or compiler to fetch, where no installed one fits. Pure functions of the facts."""

from typing import NamedTuple

from gridkit.system.machine.releases import (
    FIRST_ON_PYPI,
    OLDEST_SUPPORTED,
    RELEASES,
    Release,
    Version,
)
from gridkit.toolchain import parts, toolkits
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.parts import Cuda, Gcc, Part, Source
from gridkit.toolchain.targets import fit
from gridkit.toolchain.toolkits import Toolkit

# Where no driver is known: it builds the most architectures, and runs on the most drivers.
_WIDEST = Version(12, 9)


class _Rank(NamedTuple):
    """What counts against a release, the most serious first. The least one is taken."""

    gpus_without_own_cubin: int
    must_be_downloaded: bool
    is_from_the_second_source: bool
    is_newer_than_ideal: bool
    distance_from_ideal: int


def is_within_reach(facts: Facts, part: Part) -> bool:
    if part in facts.added:
        return False  # It did not help.
    return part in facts.cached or facts.settings.fetch is not False


def has_host(facts: Facts, newest_gcc: int | None) -> bool:
    return any(toolkits.accepts(newest_gcc, compiler) for compiler in facts.host_compilers)


def _host_for(facts: Facts, cuda: Version) -> Gcc | None:
    """CUDAHOSTCXX is a decision, as CUDA_HOME is."""
    gcc = parts.gcc_for(cuda)
    return gcc if is_within_reach(facts, gcc) and not facts.settings.names_host_compiler else None


def compiler_for(facts: Facts, toolkit: Toolkit) -> Gcc | None:
    """For a toolkit that would fit, if only it had a compiler that it works with."""
    # Without any compiler, nvcc does not tell where its runtime is.
    is_whole = toolkit.archs and (toolkit.cudart or not facts.host_compilers)
    if not is_whole or toolkit.version < OLDEST_SUPPORTED or fit(facts, toolkit).obstacles:
        return None
    return _host_for(facts, toolkit.version)


def _offers(facts: Facts, release: Release) -> list[Cuda]:
    offers = []
    if release.version in parts.CUDA_ON_CONDA_FORGE:
        offers.append(Cuda(release.version))
    # A toolkit from PyPI that failed here would only fail again.
    has_failed = any(t.problem and "/nvidia/cu" in t.nvcc for t in facts.toolkits)
    if release.version >= FIRST_ON_PYPI and not has_failed:
        from_pypi = Cuda(release.version, Source.PYPI)
        if facts.has_pip or from_pypi in facts.cached:
            offers.append(from_pypi)
    return [offer for offer in offers if is_within_reach(facts, offer)]


def _rank(facts: Facts, release: Release, offer: Cuda) -> _Rank:
    # The newest that writes PTX for this driver accepts the most compilers and C libraries.
    ideal = min(facts.runtime or facts.machine.cuda or _WIDEST, FIRST_ON_PYPI)
    version = release.version
    # pip is known to reach an index. But PyPI has no compiler, and then one source serves for both.
    has_own_compiler = any(not compiler.fetched_into for compiler in facts.host_compilers)
    first_source = Source.PYPI if has_own_compiler else Source.CONDA_FORGE
    return _Rank(
        gpus_without_own_cubin=len(fit(facts, release).notices),
        must_be_downloaded=offer not in facts.cached,
        is_from_the_second_source=offer.source != first_source,
        is_newer_than_ideal=version > ideal,
        distance_from_ideal=abs(100 * (version.major - ideal.major) + version.minor - ideal.minor),
    )


def toolchain(facts: Facts) -> tuple[Release, tuple[Part, ...]] | None:
    """The best release that can be had, and what to fetch for it, a compiler first."""
    if any(isinstance(part, Cuda) for part in facts.added):
        return None  # One toolkit failed its trial compile, and the others are no different.
    options = []
    for release in RELEASES:
        can_compile = has_host(facts, release.newest_gcc) or _host_for(facts, release.version)
        if can_compile and not fit(facts, release).obstacles:
            options += [(release, offer) for offer in _offers(facts, release)]
    if not options:
        return None
    release, offer = min(options, key=lambda option: _rank(facts, *option))
    if has_host(facts, release.newest_gcc):
        return release, (offer,)
    return release, (parts.gcc_for(release.version), offer)
