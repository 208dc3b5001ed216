"""Gathers every fact that the doctor judges."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.build.store import Build
from gridkit.diagnose.doctor import own, provenance, selection
from gridkit.diagnose.doctor.binaries import Binary
from gridkit.diagnose.doctor.loader import Closure, Loader
from gridkit.diagnose.doctor.provenance import Provenance
from gridkit.diagnose.doctor.search import Candidate, Found, Search
from gridkit.system.binary import loading
from gridkit.system.machine import driver
from gridkit.system.machine.gpus import Machine
from gridkit.system.python import installed
from gridkit.system.python.installed import Package
from gridkit.system.python.interpreter import Python, examine
from gridkit.toolchain import compilers, toolkits
from gridkit.toolchain.compilers import Compiler
from gridkit.toolchain.toolkits import Toolkit


@dataclass(frozen=True)
class Tools:
    compilers: tuple[Compiler, ...] = ()
    toolkits: tuple[Toolkit, ...] = ()  # The one that torch's builder would take comes first.
    problems: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Observed:
    python: Python
    machine: Machine
    local: bool  # Whether the GPUs are this machine's.
    env: Mapping[str, str] = field(default_factory=dict)
    tools: Tools | None = None  # None where only named things are examined.
    extensions: tuple[Binary, ...] = ()
    torch_imports: Closure = field(default_factory=Closure)
    found: Found = field(default_factory=Found)
    own_builds: list[list[Build]] = field(default_factory=list)  # For each gridkit that was found.
    provenance: Mapping[Candidate, Provenance] = field(default_factory=dict)
    packages: Mapping[str, Package] = field(default_factory=dict)  # By canonical name.
    loaded: loading.Answers = field(default_factory=loading.Answers)


def _tools(env: Mapping[str, str]) -> Tools:
    try:
        found = compilers.discover(env)
        host = compilers.named_by("CUDAHOSTCXX", env)
    except UsageError as error:
        return Tools(problems=error.findings)
    named, others = toolkits.discover(env, [host] if host else found)
    problems = []
    if (home := toolkits.named_home(env)) and not named:
        message, fix = f"{home} has no bin/nvcc.", "Point it at a toolkit, or unset it."
        problems.append(Finding.warning(Code.HOST_TOOLCHAIN, "CUDA_HOME", message, fix))
    every_toolkit = (named, *others) if named else tuple(others)
    return Tools(found, every_toolkit, tuple(problems))


def observe(
    arguments: Sequence[str],
    interpreter: str | None = None,
    target: Machine | None = None,
    env: Mapping[str, str] = os.environ,
) -> Observed:
    """`target` stands in for this machine, or for its driver alone if it has no GPUs."""
    local = not (target and target.gpus)
    with ThreadPoolExecutor() as pool, tempfile.TemporaryDirectory(prefix="gridkit-") as scratch:
        detected = pool.submit(driver.detect, env) if local else None
        tools = None if arguments else pool.submit(_tools, env)
        environment = examine(interpreter)
        search, loader = Search(environment, Path(scratch), env), Loader(environment, env)
        found = search.named(arguments) if arguments else search.everything()
        own_builds = own.add_rebuilds(found, environment.executable, env)
        extensions = selection.select(found, loader, environment)
        machine = detected.result() if detected else Machine()
        if target:
            machine = replace(target, gpus=target.gpus or machine.gpus)
        # torch's own libraries hold gigabytes, and gridkit's kernels have the self-test.
        others = [b for b in extensions if not (b.is_torch or b.source.is_gridkits or b.misfit)]
        loaded = loading.ask([b.source.path for b in others if b.code.containers], machine, env)
        examined = tools.result() if tools else None
    packages = installed.packages(environment.sites)
    return Observed(
        python=environment,
        machine=machine,
        local=local,
        env=env,
        tools=examined,
        extensions=tuple(extensions),
        torch_imports=loader.with_torch,
        found=found,
        own_builds=own_builds,
        provenance=provenance.trace(found.candidates.values(), packages),
        packages=packages,
        loaded=loaded,
    )
