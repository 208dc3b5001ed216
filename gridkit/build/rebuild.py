"""`gridkit rebuild`: a new CUDA binary for an installation, kept in the cache if it passes."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.base.findings import Code, Finding, FindingError, UsageError
from gridkit.build import kit, location, pipeline, recipe, store
from gridkit.build.audit import audit
from gridkit.build.check.verify import verify
from gridkit.build.ninja import Library
from gridkit.build.plan import Plan, make_plan
from gridkit.build.record import CudaStatus, Record
from gridkit.build.store import CUDA_FILE, Build
from gridkit.system.binary import fatbin
from gridkit.system.machine import arch, driver
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.toolchain import fetching
from gridkit.toolchain.facts import Facts, Settings, observe


@dataclass(frozen=True)
class Result:
    builds: list[Build]  # Several only where nothing was compiled.
    compiled: bool


def _environment(named: Sequence[Arch]) -> dict[str, str]:
    """A rebuild is always for CUDA, and --gpu overrules the settings that say otherwise."""
    env = dict(os.environ)
    if named:
        env.pop(arch.VARIABLE, None)
    elif Settings.read(env).cuda is False:
        message = "it leaves CUDA out, and the CUDA kernels are all that a rebuild compiles."
        fix = f"Run: GRIDKIT_CUDA=1 {store.command()}"
        raise UsageError(Finding.error(Code.SETTING, "GRIDKIT_CUDA=0", message, fix))
    return env | {"GRIDKIT_CUDA": "1"}


def _machines(here: Machine, named: Sequence[Arch]) -> tuple[Machine, Machine]:
    """The one to build for, and the part of it that is here and so can be tested."""
    if not named:
        return here, here
    present = tuple(gpu for gpu in here.gpus if gpu.capability in named)
    found = {gpu.capability for gpu in present}
    absent = tuple(Gpu("", capability) for capability in named if capability not in found)
    return replace(here, gpus=present + absent), replace(here, gpus=present)


def _reusable(package: Path, record: Record, settings: Settings) -> list[Build]:
    def owes_a_test(build: Build) -> bool:
        was_skipped = build.record.selftest.cuda == CudaStatus.SKIPPED
        return build.rebuilt and was_skipped and settings.selftest

    return [build for build in store.available(package, record) if not owes_a_test(build)]


def _with_cubins(known: list[Build], machine: Machine) -> list[Build]:
    """The builds that give every GPU a cubin, or none if one GPU goes without."""
    found = []
    for gpu in machine.kinds:
        build = store.choose(known, gpu, machine)
        if build is None or build.judge(gpu, machine):
            return []
        if build not in found:
            found.append(build)
    return found


def _is_as_planned(build: Build, plan: Plan) -> bool:
    made_with = build.record.plan.toolkit
    assert made_with and plan.toolkit
    try:
        audit(fatbin.read(build.binary), plan.targets, plan.wgmma)
    except FindingError:
        return False
    return made_with.version == str(plan.toolkit.version) and store.loads_here(build)


def _make(plan: Plan, facts: Facts, package: Path, carried: kit.Kit, folder: Path) -> None:
    """Fills `folder` with a binary that passed and its record, or raises FindingError."""
    toolkit = plan.toolkit
    assert toolkit

    def cuda_alone(objects: Path) -> list[Library]:
        return [recipe.cuda_library(plan, toolkit, objects, carried.python_headers)]

    pipeline.compile_libraries(cuda_alone, carried.csrc, folder, plan.jobs)
    code = audit(fatbin.read(folder / CUDA_FILE), plan.targets, plan.wgmma)
    if reason := store.load_error(folder / CUDA_FILE):
        message = f"the new binary cannot be loaded here: {reason}."
        fix = "Set CXX and CUDAHOSTCXX to the compiler of this system's C++ library."
        raise FindingError(Finding.error(Code.SYSTEM_LIBRARY, "audit", message, fix))
    record = pipeline.untested_record(plan, carried.csrc, code)
    record.save(folder)
    if facts.settings.selftest:
        pipeline.say("running the self-test")
        replace(record, selftest=verify(package, facts, rebuilt=folder)).save(folder)


def rebuild(named: Sequence[Arch] = (), force: bool = False) -> Result:
    """For the `named` capabilities, or else for what an install would build here."""
    env = _environment(named)
    settings = Settings.read(env)
    package, record = location.find()
    wanted, testable = _machines(driver.detect(env), named)

    def known() -> list[Build]:
        return [] if force else _reusable(package, record, settings)

    if not settings.request and (found := _with_cubins(known(), wanted)):
        return Result(found, compiled=False)
    carried = kit.find(package, record)
    shelf = store.shelf(package)
    with store.locked(shelf):
        facts = fetching.equip(observe(env, wanted), pipeline.say, env)
        plan = make_plan(facts)
        for build in known():  # Asked again, as the process before this one may have made it.
            if _is_as_planned(build, plan):
                return Result([build], compiled=False)
        pipeline.announce(facts, plan)
        try:
            with tempfile.TemporaryDirectory(prefix="gridkit-") as scratch:
                _make(plan, replace(facts, machine=testable), package, carried, Path(scratch))
                return Result([store.keep(Path(scratch), shelf)], compiled=True)
        except OSError as error:
            message = f"it cannot write its files: {error}."
            fix = "Point TMPDIR, and GRIDKIT_BUILD_DIR if it is set, at a writable disk with room."
            raise FindingError(Finding.error(Code.BUILD_PROCESS, "rebuild", message, fix)) from None
