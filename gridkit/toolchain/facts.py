"""Everything that a build depends on, observed once."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gridkit.base import environment, limits
from gridkit.system.machine import arch, driver
from gridkit.system.machine.gpus import Machine
from gridkit.system.machine.releases import Version
from gridkit.system.python import interpreter
from gridkit.toolchain import compilers, parts, toolkits
from gridkit.toolchain.compilers import Compiler
from gridkit.toolchain.parts import Part
from gridkit.toolchain.toolkits import Toolkit


@dataclass(frozen=True)
class Settings:
    cuda: bool | None = None  # None: build it if the machine calls for it.
    request: arch.Request | None = None
    cuda_home: str | None = None
    jobs: int | None = None
    selftest: bool = True
    selftest_seconds: float = 300
    fetch: bool | None = None  # None: fetch what is missing. True: use nothing that is installed.
    names_host_compiler: bool = False
    wgmma: bool = True

    @staticmethod
    def read(env: Mapping[str, str]) -> "Settings":
        cuda = environment.switch(env, "GRIDKIT_CUDA")
        if cuda is None and environment.switch(env, "FORCE_CUDA"):
            cuda = True
        fetch = environment.switch(env, "GRIDKIT_FETCH")
        home = None if fetch else toolkits.named_home(env)
        return Settings(
            cuda=cuda,
            request=None if cuda is False else arch.parse_list(env.get(arch.VARIABLE, "")),
            cuda_home=str(home) if home else None,
            jobs=environment.count(env, "MAX_JOBS"),
            selftest=environment.switch(env, "GRIDKIT_SELFTEST") is not False,
            selftest_seconds=environment.seconds(
                env, "GRIDKIT_SELFTEST_TIMEOUT", Settings.selftest_seconds
            ),
            fetch=fetch,
            names_host_compiler=not fetch and bool(environment.text(env, "CUDAHOSTCXX")),
            wgmma=environment.switch(env, "GRIDKIT_WGMMA") is not False,
        )


@dataclass(frozen=True)
class Facts:
    settings: Settings = field(default_factory=Settings)
    machine: Machine = field(default_factory=Machine)
    named_toolkit: Toolkit | None = None  # The one in CUDA_HOME.
    toolkits: tuple[Toolkit, ...] = ()  # The others.
    compiler: Compiler | None = None
    host_compilers: tuple[Compiler, ...] = ()  # Those that nvcc may be given.
    cpu_kind: str = "x86_64"
    processors: int = 1
    memory: int = 2**32
    runtime: Version | None = None  # The CUDA of a torch that the binary must link.
    has_pip: bool = True
    cached: frozenset[Part] = frozenset()  # What earlier builds have fetched.
    added: frozenset[Part] = frozenset()  # Those that are now among the toolkits and compilers.

    def jobs(self, memory_per_job: int) -> int:
        return self.settings.jobs or max(1, min(self.processors, self.memory // memory_per_job))


def _usable_compilers(env: Mapping[str, str]) -> tuple[Compiler, ...]:
    """The one in CXX is the user's decision, however old."""
    named = compilers.named_by("CXX", env)
    return tuple(c for c in compilers.discover(env) if c == named or not c.is_too_old)


def observe(env: Mapping[str, str] = os.environ, machine: Machine | None = None) -> Facts:
    """`machine` stands in for this one's GPUs and driver."""
    settings = Settings.read(env)
    found = () if settings.fetch else _usable_compilers(env)
    facts = Facts(
        settings=settings,
        compiler=found[0] if found else None,
        host_compilers=found,
        cpu_kind=platform.machine(),
        processors=limits.processors(),
        memory=limits.memory(),
        has_pip=interpreter.has_pip(),
        cached=parts.cached(env),
    )
    if settings.cuda is False:
        return facts
    facts = replace(facts, machine=machine or driver.detect(env))
    if settings.fetch:
        return facts
    named_host = compilers.named_by("CUDAHOSTCXX", env)
    hosts = (named_host,) if named_host else found
    named_toolkit, other_toolkits = toolkits.discover(env, hosts)
    return replace(
        facts, named_toolkit=named_toolkit, toolkits=other_toolkits, host_compilers=hosts
    )
