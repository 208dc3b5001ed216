"""Turns the verdicts of a function's calls into one finding for each cause, with its cure."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gridkit.base.findings import Code, Finding, Word
from gridkit.check.call import Call
from gridkit.check.causes import Cause
from gridkit.diagnose.doctor.faults import listed
from gridkit.testing._report import Status
from gridkit.testing._verdicts import Failure, Verdict


class Group(Word):
    """In the order of the report."""

    AS_IT_RUNS = "as_it_runs"
    OTHER_INPUTS = "other_inputs"
    CRASHES = "crashes"
    UNCHECKED = "unchecked"
    REFUSED = "refused"


@dataclass(frozen=True)
class Found:
    group: Group
    cause: Cause
    finding: Finding
    location: str = ""
    case: Path | None = None


@dataclass(frozen=True)
class Tried:
    call: Call
    case: Path
    verdicts: list[Verdict]


_WHAT = {
    Cause.CALL: "fails as it is called",
    Cause.UNWRITTEN: "uses memory that nothing has written",
    Cause.RACE: "gives other values each time",
    Cause.NOT_FINITE: "computes no number",
    Cause.INPUT_STRIDES: "ignores the layout of {names}",
    Cause.GRADIENT_STRIDES: "ignores the layout of {names} in its backward pass",
    Cause.STREAM: "ignores the current stream",
    Cause.DEVICE: "ignores which GPU its tensors are on",
    Cause.DTYPE: "misreads {names}",
    Cause.EMPTY: "cannot take an empty batch",
    Cause.BACKWARD: "has a wrong gradient for {names}",
}
_CURES = {
    Cause.UNWRITTEN: "Allocate it with zeros, or have the kernel write every element.",
    Cause.RACE: "Look for a sum without atomics, or a missing barrier. If it is meant to be "
    "random, add --skip race.",
    Cause.STREAM: "Give each launch at::cuda::getCurrentCUDAStream(), fourth in its <<< >>>.",
    Cause.DEVICE: "Begin its C++ with: const at::cuda::OptionalCUDAGuard guard(device_of(input));",
    Cause.DTYPE: "Convert its inputs, or read them with data_ptr<float>(), which refuses others.",
    Cause.EMPTY: "Return early where there are no elements.",
    Cause.BACKWARD: "Mend it, or add --skip backward if the gradient is meant as a surrogate.",
}
_IS_FATAL = (Failure.CUDA, Failure.DEATH)


def _strides_cure(cause: Cause, names: list[str], call: Call, written: set[str]) -> str:
    method = "forward" if cause is Cause.INPUT_STRIDES else "backward"
    read, cures = [name for name in names if name not in written], []
    copies = [f"{name}.contiguous()" for name in read]
    if place := call.definitions.get(method) if read else "":
        is_code = all(map(str.isidentifier, read))
        line = f"{', '.join(read)} = {', '.join(copies)}" if is_code else listed(copies)
        cures.append(f"Begin {method}, at {place}, with: {line}")
    elif read and method == "forward":
        cures.append(f"Call .contiguous() on {listed(read)} before {call.site}")
    elif read:
        cures.append("Call .contiguous() on the gradient at the start of its backward pass.")
    if outputs := [name for name in names if name in written]:
        cures.append(f"Allocate {listed(outputs)} with memory_format=torch.contiguous_format.")
    return " ".join(cures)


def _in_own_words(detail: str, call: Call) -> str:
    """A trial knows the tensors only by their numbers."""
    names = {str(argument.number): argument.name for argument in call.arguments}

    def name(match: re.Match[str]) -> str:
        known = names.get(match[2], f"tensor {match[2]}")
        return f"the gradient of {known}" if match[1] == "gradient" else known

    return re.sub(r"\b(gradient|argument) (\d+)(?= at \[| has shape| is | are |$)", name, detail)


def _group(verdict: Verdict, call: Call) -> Group | None:
    cause = verdict.about.cause if verdict.about else Cause.CALL
    if verdict.status == Status.PASSED:
        return None
    if verdict.status == Status.SKIPPED:
        return Group.UNCHECKED if cause in (Cause.CALL, Cause.RACE, Cause.BACKWARD) else None
    if not verdict.about:
        return Group.UNCHECKED if verdict.status == Status.FAILED else None
    is_an_error = verdict.failure in (None, Failure.RAISED)
    if cause is Cause.CALL and not call.has_returned:
        return Group.REFUSED if is_an_error else Group.AS_IT_RUNS
    # What went well in the program and not here may depend on something that was not kept.
    if verdict.about.as_it_runs:
        is_unlike = is_an_error or (cause is Cause.CALL and verdict.failure is Failure.DEATH)
        return Group.UNCHECKED if is_unlike else Group.AS_IT_RUNS
    if verdict.failure in _IS_FATAL:
        return Group.CRASHES
    return Group.REFUSED if is_an_error or cause is Cause.EMPTY else Group.OTHER_INPUTS


def _cause(verdict: Verdict) -> Cause:
    return verdict.about.cause if verdict.about else Cause.CALL


def _fault(group: Group, alike: list[tuple[Tried, Verdict]]) -> Found:
    """The first speaks for all."""
    tried, verdict = alike[0]
    call, cause = tried.call, _cause(verdict)
    names = list(dict.fromkeys(v.about.argument for _, v in alike if v.about.argument))
    message = f"{_WHAT[cause].format(names=listed(names))}. "
    detail = _in_own_words(verdict.detail, call)
    if cause in (Cause.CALL, Cause.NOT_FINITE, Cause.UNWRITTEN):
        message += f"{detail[0].upper()}{detail[1:]}"
    else:
        message += f"When {verdict.case}{':' if cause is Cause.BACKWARD else ','} {detail}"
    fix = _CURES.get(cause, "")
    if cause is Cause.DTYPE and verdict.failure is not Failure.VALUES:
        message, fix = message.replace("misreads", "cannot take", 1), "Refuse it with TORCH_CHECK."
    if cause in (Cause.INPUT_STRIDES, Cause.GRADIENT_STRIDES):
        written = {each.name for each in call.arguments if each.number in tried.verdicts[0].shown}
        fix = _strides_cure(cause, names, call, written)
    codes = {Failure.LAUNCH: Code.LAUNCH_FAILED, Failure.VALUES: Code.WRONG_RESULT}
    code = codes.get(verdict.failure or Failure.VALUES, Code.CRASHED)
    finding = Finding.error(code, call.name, message.rstrip(".") + ".", fix)
    return Found(group, cause, finding, call.location, tried.case)


def _refusal(alike: list[tuple[Tried, Verdict]]) -> Found:
    kinds = {
        Cause.CALL: "the program's own call",
        Cause.INPUT_STRIDES: "other layouts",
        Cause.GRADIENT_STRIDES: "strided gradients",
        Cause.EMPTY: "an empty first axis",
        Cause.STREAM: "a side stream",
        Cause.DEVICE: "another current GPU",
    }
    what = dict.fromkeys(kinds.get(_cause(v), v.about.argument) for _, v in alike)
    tried, first = alike[0]
    message = f"raises for {', '.join(what)}. First: {first.detail.removeprefix('it raised ')}"
    finding = Finding.note(Code.REFUSED, tried.call.name, message)
    return Found(Group.REFUSED, _cause(first), finding, tried.call.location)


def unchecked(call: Call, why: str, cause: Cause = Cause.CALL) -> Found:
    finding = Finding.warning(Code.UNCHECKED, call.name, why.rstrip(".") + ".")
    return Found(Group.UNCHECKED, cause, finding, call.location)


def of_function(calls: list[Tried]) -> Iterator[Found]:
    grouped = [(_group(v, t.call), t, v) for t in calls for v in t.verdicts]
    ranked = [(group, t, v) for group in Group for its, t, v in grouped if its is group]
    faults = [entry for entry in ranked if entry[0] not in (Group.UNCHECKED, Group.REFUSED)]
    for cause in dict.fromkeys(_cause(verdict) for _, _, verdict in faults):
        alike = [entry for entry in faults if _cause(entry[2]) is cause]
        yield _fault(alike[0][0], [(tried, verdict) for _, tried, verdict in alike])

    settled = {_cause(verdict) for _, _, verdict in faults}
    answered = {_cause(v) for t in calls for v in t.verdicts if v.status == Status.PASSED}
    for group, tried, verdict in ranked:
        if _cause(verdict) is Cause.BACKWARD and Cause.BACKWARD in answered:
            continue
        if group is Group.UNCHECKED and (cause := _cause(verdict)) not in settled:
            settled.add(cause)
            what = "a call was not checked in full"
            what = what if cause is Cause.CALL else f"the check {cause} gave no answer"
            yield unchecked(tried.call, f"{what}: {verdict.detail}", cause)
    if refusals := [
        (t, v) for g, t, v in ranked if g is Group.REFUSED and _cause(v) not in settled
    ]:
        yield _refusal(refusals)
