"""The whole native build: observe, plan, compile, audit, self-test, record."""

import fcntl
import os
import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

from gridkit.build import ninja, recipe
from gridkit.build.audit import audit
from gridkit.build.plan import Plan, make_plan
from gridkit.build.user_torch import torch_warnings
from gridkit.build.verify import verify
from gridkit.errors import FindingError, Severity
from gridkit.toolchain import environment, fatbin, fetching
from gridkit.toolchain.arch import format_list
from gridkit.toolchain.facts import Facts, observe
from gridkit.toolchain.record import (
    CudaStatus,
    Record,
    RecordedCode,
    RecordedPlan,
    SelfTestVerdict,
    source_hash,
)
from gridkit.toolchain.verdict import verdict

_SKIPPED = SelfTestVerdict(CudaStatus.SKIPPED, "Skipped by GRIDKIT_SELFTEST=0: nothing was run.")


def _say(text: str) -> None:
    print(f"gridkit: {text}", flush=True)


def _announce(facts: Facts, plan: Plan) -> None:
    if plan.toolkit:
        targets = format_list(plan.targets)
        _say(f"building for {targets} with {plan.toolkit}; {facts.machine.driver_name}")
    for notice in (*plan.notices, *torch_warnings(facts.machine)):
        _say(f"{notice.severity}: {notice}")
        if notice.severity == Severity.WARNING:
            # Recent pip shows warnings even when the build succeeds.
            warnings.warn(str(notice), stacklevel=1)


def _compile(plan: Plan, csrc: Path, package: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="gridkit-") as scratch:
        folder = Path(environment.text(os.environ, "GRIDKIT_BUILD_DIR") or scratch).expanduser()
        folder = folder / "gridkit-objects"
        folder.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when a build is killed.
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            ninja.mirror(csrc, folder / "csrc")
            libraries = recipe.libraries(plan, folder)
            ninja.build(libraries, folder, plan.jobs)
            for library in libraries:
                shutil.copy(folder / library.name, package)
    for carried in recipe.carried_libraries(plan):
        shutil.copy(carried, package)


def build_package(csrc: Path, package: Path) -> None:
    """Fills `package` with binaries that passed, or exits with a verdict and no traceback."""
    try:
        facts = fetching.equip(observe(), _say)
        plan = make_plan(facts)
        _announce(facts, plan)
        shutil.rmtree(package, ignore_errors=True)
        package.mkdir(parents=True)
        _compile(plan, csrc, package)
        code = fatbin.read(package / "cuda.so") if plan.toolkit else None
        if code:
            audit(code, plan.targets)
    except FindingError as error:
        raise verdict("the kernels cannot be built", error) from None

    (package / "__init__.py").write_text('"""The binaries that gridkit.native loads."""\n')
    holds = RecordedCode(**code.to_json()) if code else RecordedCode(cubins=[], ptx=[])
    planned = RecordedPlan.from_json(plan.to_json())
    record = Record(source_hash(csrc), planned, holds, plan.notices, _SKIPPED)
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
    _say(f"self-test: {record.selftest.message}")
