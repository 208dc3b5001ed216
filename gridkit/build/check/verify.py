"""Runs the install-time self-test in a child process, where a hang or a crash can be reported."""

from functools import partial
from pathlib import Path

from gridkit.base import child
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build.check.without_torch import verdict_and_errors
from gridkit.build.record import Record, SelfTestVerdict
from gridkit.build.store import Build, without_wgmma
from gridkit.toolchain.facts import Facts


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
    sources = Path(__file__).parents[3]
    ending = child.run(
        partial(verdict_and_errors, build, facts.machine),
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
