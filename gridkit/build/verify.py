"""Runs the install-time self-test in a child process, where a hang or a crash can be reported."""

import importlib
from functools import partial
from pathlib import Path
from typing import Any

from gridkit.errors import Code, Finding, FindingError
from gridkit.toolchain import child
from gridkit.toolchain.builds import Build, without_wgmma
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.machine import Machine
from gridkit.toolchain.record import Record, SelfTestVerdict


def _self_test(build: Build, machine: Machine, tell: child.Tell) -> Any:
    # Imported by name and only in the child: the build itself never loads the binaries.
    without_torch = importlib.import_module("gridkit.selftest.without_torch")
    return without_torch.verdict_and_errors(build, machine, tell)


def _cut_short(ending: child.Ending) -> Finding:
    message = f"the self-test {ending.outcome.ending}."
    was_on_cpu = ending.value
    if was_on_cpu:
        fix = "No GPU took part. Build with another compiler (set CXX), and report this."
    else:
        fix = "Check the GPU and its driver with nvidia-smi."
    if ending.hung:
        fix += " If it is only slow, raise GRIDKIT_SELFTEST_TIMEOUT."
    else:
        message += ending.last_words
    return Finding.error(Code.LAUNCH_FAILED, ending.step, message, fix)


def verify(package: Path, facts: Facts, rebuilt: Path | None = None) -> SelfTestVerdict:
    """Returns the verdict for the record, or raises FindingError.

    `rebuilt` holds a CUDA binary and its record, to be tested in place of the package's own.
    """
    folder = rebuilt or package
    build = Build(folder, Record.load(folder), rebuilt=rebuilt is not None)
    sources = Path(__file__).parents[2]
    ending = child.run(
        partial(_self_test, build, facts.machine),
        facts.settings.selftest_seconds,
        import_first=[package.parent, sources],
    )
    if not ending.finished:
        finding = _cut_short(ending)
        if ending.step.startswith("conv_") and not ending.value:
            finding = without_wgmma(finding, facts.machine.gpus, is_installing=rebuilt is None)
        raise FindingError(finding)
    verdict: SelfTestVerdict = ending.value[0]
    errors: list[Finding] = ending.value[1]
    if errors:
        raise FindingError(*errors)
    return verdict
