"""The whole native build: observe, plan, compile, audit, self-test, record."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from gridkit.base import environment, lock
from gridkit.base.findings import Finding, FindingError, Severity
from gridkit.base.verdict import verdict
from gridkit.build import kit, ninja, recipe
from gridkit.build.audit import audit
from gridkit.build.check.verify import verify
from gridkit.build.ninja import Library
from gridkit.build.plan import Plan, make_plan
from gridkit.build.record import (
    CudaStatus,
    Record,
    RecordedCode,
    RecordedPlan,
    SelfTestVerdict,
    source_hash,
)
from gridkit.build.user_torch import torch_warnings
from gridkit.system.binary import fatbin
from gridkit.system.binary.fatbin import DeviceCode
from gridkit.system.machine.arch import format_list
from gridkit.toolchain import fetching
from gridkit.toolchain.facts import Facts, observe

_SKIPPED = SelfTestVerdict(CudaStatus.SKIPPED, "Skipped by GRIDKIT_SELFTEST=0: nothing was run.")


def say(text: str) -> None:
    print(f"gridkit: {text}", flush=True)


def announce(facts: Facts, plan: Plan) -> list[Finding]:
    """Returns the notices that it printed."""
    if plan.toolkit:
        targets = format_list(plan.targets)
        say(f"building for {targets} with {plan.toolkit}; {facts.machine.driver_name}")
    notices = [*plan.notices, *torch_warnings(facts.machine)]
    for notice in notices:
        say(f"{notice.severity}: {notice}")
    return notices


def compile_libraries(
    libraries_in: Callable[[Path], list[Library]], csrc: Path, destination: Path, jobs: int
) -> None:
    """`libraries_in` is given the folder for the objects, once that holds a copy of csrc."""
    with tempfile.TemporaryDirectory(prefix="gridkit-") as scratch:
        folder = Path(environment.text(os.environ, "GRIDKIT_BUILD_DIR") or scratch).expanduser()
        folder = folder / "gridkit-objects"
        folder.mkdir(parents=True, exist_ok=True)
        with lock.held(folder, lambda: say(f"waiting for another build in {folder}")):
            recipe.copy_sources(csrc, folder)
            libraries = libraries_in(folder)
            ninja.build(libraries, folder, jobs)
            for library in libraries:
                shutil.copy(folder / library.name, destination)


def untested_record(plan: Plan, csrc: Path, code: DeviceCode | None) -> Record:
    holds = RecordedCode(**code.to_json()) if code else RecordedCode(cubins=[], ptx=[])
    planned = RecordedPlan.from_json(plan.to_json())
    return Record(source_hash(csrc), planned, holds, plan.notices, _SKIPPED)


def _warn_through_pip(notices: list[Finding]) -> None:
    """Recent pip shows warnings even when the build succeeds."""
    for notice in notices:
        if notice.severity == Severity.WARNING:
            warnings.warn(str(notice), stacklevel=1)


def build_package(csrc: Path, package: Path) -> None:
    """Fills `package` with binaries that passed, or exits with a verdict and no traceback."""
    try:
        facts = fetching.equip(observe(), say)
        plan = make_plan(facts)
        notices = announce(facts, plan)
        _warn_through_pip(notices)
        shutil.rmtree(package, ignore_errors=True)
        package.mkdir(parents=True)
        compile_libraries(partial(recipe.libraries, plan), csrc, package, plan.jobs)
        for carried in recipe.carried_libraries(plan):
            shutil.copy(carried, package)
        code = fatbin.read(package / "cuda.so") if plan.toolkit else None
        if code:
            code = audit(code, plan.targets, plan.wgmma)
    except FindingError as error:
        raise verdict("the kernels cannot be built", error) from None

    (package / "__init__.py").write_text('"""The binaries that gridkit.native loads."""\n')
    kit.pack(csrc, package)
    record = untested_record(plan, csrc, code)
    record.save(package)
    if facts.settings.selftest:
        try:
            record = replace(record, selftest=verify(package, facts))
        except FindingError as error:
            raise verdict(
                "the self-test failed",
                error,
                f"The binary holds {code or 'no CUDA code'}.",
                "To install without the self-test, set GRIDKIT_SELFTEST=0.",
            ) from None
        record.save(package)
    shutil.rmtree(package / "__pycache__", ignore_errors=True)
    say(f"self-test: {record.selftest.message}")
