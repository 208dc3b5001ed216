"""Names the cause of a launch that failed, or that cannot have worked."""

import io
from collections.abc import Iterator
from dataclasses import replace

from gridkit.base.findings import Code, Finding
from gridkit.check.causes import Cause
from gridkit.check.replay.findings import Found, Group, Tried
from gridkit.diagnose.doctor.faults import listed
from gridkit.diagnose.doctor.observe import observe
from gridkit.diagnose.doctor.report import judge
from gridkit.diagnose.explain.engine import explain
from gridkit.system.binary.coverage import Runs
from gridkit.testing._verdicts import Failure

_STOP_A_LAUNCH = (Code.ARCH_MISSING, Code.PTX_TOO_NEW, Code.CUDA_VERSION_MISMATCH, Code.DRIVER)


def _fails_at_once(tried: Tried) -> bool:
    return tried.verdicts[0].failure in (Failure.LAUNCH, Failure.CUDA, Failure.DEATH)


def of_binaries(calls: list[Tried]) -> Iterator[tuple[Found, set[str]]]:
    """Each with the functions that it explains. The binary tells what an extension keeps quiet."""
    on_gpu = [tried for tried in calls if tried.call.is_on_gpu]
    for binary in dict.fromkeys(file for tried in on_gpu for file in tried.call.binaries):
        diagnosis = judge(observe([binary]))
        causes = [f for f in diagnosis.findings if f.is_error and f.code in _STOP_A_LAUNCH]
        its = [tried for tried in on_gpu if binary in tried.call.binaries]
        failing = list(filter(_fails_at_once, its))
        runs = {runs for extension in diagnosis.extensions for runs in extension.runs.values()}
        lacks_code = runs == {Runs.NO} and any(f.code in _STOP_A_LAUNCH[:2] for f in causes)
        if not (causes and (failing or lacks_code)):
            continue
        first, names = (failing or its)[0], [t.call.name for t in (its if lacks_code else failing)]
        sign = f"In {first.call.name}, {first.verdicts[0].detail}" if failing else "It says nothing"
        message = f"launches kernels that do not run. {causes[0].message} {sign.rstrip('.')}."
        finding = Finding.error(Code.LAUNCH_FAILED, listed(names), message, causes[0].fix)
        yield (
            Found(Group.AS_IT_RUNS, Cause.CALL, finding, first.call.location, first.case),
            {*names},
        )


def with_known_cure(found: Found) -> Found:
    """From the rules of `gridkit explain`, for an error that the binary does not account for."""
    if found.finding.fix or not found.finding.is_error:
        return found
    explained = explain(io.BytesIO(found.finding.message.encode()), cures=True)
    for known, _ in explained.findings:
        message = f"{found.finding.message} Cause: {known.message}"
        return replace(found, finding=replace(found.finding, message=message, fix=known.fix))
    return found
