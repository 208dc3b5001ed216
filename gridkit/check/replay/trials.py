"""The trials of one kept call: as the program made it, and varied in what stays valid."""

import time
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gridkit.base.difference import Difference
from gridkit.check.call import Pattern
from gridkit.check.case import Case
from gridkit.check.causes import Cause
from gridkit.check.replay.subject import Replay, as_given, in_pattern
from gridkit.testing import _gpu_checks, _gradient_check, _layouts, _other_dtypes, _precision, _runs
from gridkit.testing._layouts import Layout
from gridkit.testing._report import Status
from gridkit.testing._subject import Run, Skip, Trial, wrong
from gridkit.testing._value_checks import not_finite, without_rows
from gridkit.testing._verdicts import Verdict

_RUNS_FOR_A_GRADIENT = 300  # About as many as finite differences take for one input.
SECONDS_FOR_A_CALL = 60


@dataclass(frozen=True)
class About:
    cause: Cause
    as_it_runs: bool = False
    argument: str = ""


def _trial(case: str, run: Callable[[], Iterator[Difference]], *about: Any, **more: Any) -> Trial:
    return Trial(case, run, About(*about).cause, about=About(*about), **more)


def _as_called(replay: Replay) -> Iterator[Difference]:
    replay.mutates = replay.written()
    if not replay.evaluate(layout={n: as_given(replay.case, n) for n in replay.odd}):
        raise Skip("it returns no tensor or number, and changes none")
    yield from ()


def _takes_contiguous_copies(replay: Replay) -> Iterator[Difference]:
    replay.attempt()
    yield from ()


def _differing(replay: Replay, other: Run) -> dict[str, Difference]:
    found = {}
    for name, x in replay.baseline.items():
        for difference in replay.compare(other, Run({name: x}, replay.baseline.noise)):
            if not difference.ok:
                found[name] = difference
    replay.unsteady |= found.keys()
    return found


def _new_nans(x: Tensor, before: Tensor) -> int:
    """By their bits, as what lay there before may have been another NaN."""
    now, then = (
        each.flatten().view(torch.uint8).view(-1, x.element_size()) for each in (x, before)
    )
    return int((x.flatten().isnan() & (now != then).any(1)).sum())


def _on_poisoned_memory(replay: Replay) -> Iterator[Difference]:
    """Whole numbers that are not written are often a workspace, and so only left out later."""
    plain = replay.baseline  # First, or it could be given the memory that holds NaN.
    with _runs.deterministic(warn_only=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        poisoned = replay.attempt()
    for name, x in poisoned.items():
        before = plain.get(name, x)
        if x.shape == before.shape and x.numel() and (new := _new_nans(x, before)):
            replay.unsteady |= {name}
            yield wrong(f"{new:,} of the {x.numel():,} elements of {name} are never written")
        elif not (x.is_floating_point() or torch.equal(x, before)):
            replay.unsteady |= {name}


def _again(replay: Replay) -> Iterator[Difference]:
    """Atomics may order a result in any way, and a sampler may choose other indices."""
    other = replay.evaluate()
    differing = _differing(replay, other)
    in_order = (
        run.after(lambda results: {name: _sorted(results[name]) for name in differing})
        for run in (other, replay.baseline)
    )
    chooses = any(not replay.baseline[name].is_floating_point() for name in replay.unsteady)
    if not chooses:
        yield from replace(replay, unsteady=frozenset()).compare(*in_order)
    if differing:
        raise Skip(f"{', '.join(differing)} may be random or in any order, and was left out")


def _sorted(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).flatten().sort().values


def _input_in(replay: Replay, number: int, layout: Layout) -> Iterator[Difference]:
    yield from replay.in_layout({number: layout})


def _gradient_in(replay: Replay, place: int, layout: Layout) -> Iterator[Difference]:
    # An expanded layout has other values, which the contiguous run must have too.
    plain = replay.attempt(gradient={place: lambda x: _layouts.contiguous(layout(x))})
    yield from replay.compare(replay.attempt(gradient={place: layout}), plain)


def _after_first_row(x: Tensor) -> Tensor:
    return torch.cat([x[:1], x])[1:]


def _other_layouts(x: Tensor) -> Iterator[tuple[str, Layout]]:
    """Those that ordinary code makes, where they differ from the contiguous one."""
    layouts = {"transposed": _layouts.permuted, "a slice": _layouts.sliced}
    layouts |= {"channels-last": _layouts.channels_last} if x.dim() in (4, 5) else {}
    shell = torch.empty(x.shape, device="meta")
    yield from ((name, f) for name, f in layouts.items() if not f(shell).is_contiguous())
    if x.is_cuda and x.dim() and len(x) and x[0].numel() * x.element_size() % 16:
        yield "the rows after a first", _after_first_row


def _of_inputs(replay: Replay) -> Iterator[Trial]:
    for argument in replay.case.call.arguments:
        number, name, cause = argument.number, argument.name, Cause.INPUT_STRIDES
        packed, run = replay.case.parcel.tensors[number], partial(_input_in, replay, number)
        if argument.is_guarded or number in replay.pinned:
            continue
        if number in replay.odd:
            case = f"{name} has strides {list(packed['strides'])}"
            yield _trial(case, partial(run, as_given(replay.case, number)), cause, True, name)
        for words, layout in (
            [] if number in replay.mutates else _other_layouts(replay.inputs[number])
        ):
            # A weight gets only the layout that `to(memory_format=...)` gives a whole model.
            if not packed["is_parameter"] or layout is _layouts.channels_last:
                yield _trial(f"{name} is {words}", partial(run, layout), cause, False, name)


def _words_for(pattern: Pattern, shell: Tensor) -> str:
    if len(pattern) < shell.dim():
        return "expanded, as after a sum"
    return "a slice" if any(has_gaps for _, has_gaps in pattern) else "permuted"


def _of_gradients(replay: Replay) -> Iterator[Trial]:
    call, outputs = replay.case.call, list(replay.baseline.values())
    if not any(map(_runs.is_gradient, replay.baseline)):
        return
    for place, number in enumerate(replay.differentiated):
        names = dict(enumerate(call.gradient_names))
        name = names.get(number, f"the gradient of result {number}")
        shell = torch.empty(outputs[number].shape, device="meta")
        patterns = [pattern for other, pattern in call.gradients if other == number]
        layouts = [(_words_for(p, shell), in_pattern(p), True) for p in patterns]
        layouts += [(_words_for([], shell), in_pattern([]), False)]
        layouts += [(words, layout, False) for words, layout in _other_layouts(shell)]
        for words, layout, as_it_runs in layouts:
            if not layout(shell).is_contiguous():
                run = partial(_gradient_in, replay, place, layout)
                yield _trial(f"{name} is {words}", run, Cause.GRADIENT_STRIDES, as_it_runs, name)


def _may_point_at_rows(x: Tensor, rows: int) -> bool:
    """As indices and offsets do, and the first column of a list of boxes."""
    column = (x if x.dim() < 2 or not x.is_floating_point() else x[..., 0]).detach().double()
    return bool(((column == column.round()) & (column >= -1) & (column <= rows)).all())


def _can_be_emptied(replay: Replay) -> bool:
    """Not if anything else tells of the first axis, as that would then be wrong."""
    sized = [
        (x, packed)
        for x, packed in zip(replay.inputs, replay.case.parcel.tensors, strict=True)
        if x.dim()
    ]
    if not sized or not len(sized[0][0]) or sized[0][1]["is_parameter"]:
        return False
    rows = len(sized[0][0])
    for x, packed in sized:
        if packed["is_parameter"]:
            if len(x) == rows:
                return False
        elif len(x) != rows and (
            rows in x.shape or len(x) == rows + 1 or _may_point_at_rows(x, rows)
        ):
            return False
    numbers = replay.case.call.numbers
    return not any(number in (rows, sized[0][0].numel()) for number in numbers)


def _against_finite_differences(
    replay: Replay, number: int, dtypes: list[torch.dtype]
) -> Iterator[Difference]:
    start = time.monotonic()
    replay.evaluate(inputs=replay.detached_inputs())
    if (time.monotonic() - start) * _RUNS_FOR_A_GRADIENT > SECONDS_FOR_A_CALL:
        raise Skip("it is too large for finite differences. Use smaller inputs")
    yield from _gradient_check.of_input(replay, number, dtypes)


def _variations(replay: Replay, done: list[Verdict]) -> Iterator[Trial]:
    call = replay.case.call
    yield from _of_inputs(replay)
    yield from _of_gradients(replay)
    if call.is_on_gpu:
        run = partial(_gpu_checks.on_side_stream, replay)
        yield _trial("it is called on a side stream", run, Cause.STREAM, call.is_on_side_stream)
        run = partial(_gpu_checks.on_other_gpu, replay)
        yield _trial("another GPU is the current one", run, Cause.DEVICE, call.is_on_other_gpu)

    # Where the dtypes are mixed, which of them may change together is not known.
    own = {x.dtype for x in replay.inputs if x.is_floating_point()}
    sound = set(own) if len(own) == 1 else set()
    for dtype in [each for each in _runs.FLOATS if each not in own] if sound else []:
        name = str(dtype).removeprefix("torch.")
        # Real kernels lose digits in 16 bits. One that misreads a dtype is far off in most places.
        run = partial(_other_dtypes.differences, replay, dtype, only_gross=True)
        case = f"the inputs are {name}"
        yield _trial(case, run, Cause.DTYPE, False, name)
        if any((verdict.case, verdict.status) == (case, Status.PASSED) for verdict in done):
            sound.add(dtype)
    if _can_be_emptied(replay):
        forward = replace(replay, inputs=replay.detached_inputs())
        yield _trial("the first axis is empty", partial(without_rows, forward), Cause.EMPTY)
        if call.gradients:
            case = "the first axis is empty in the backward pass"
            yield _trial(case, partial(without_rows, replay), Cause.EMPTY)

    dtypes = [dtype for dtype in (torch.float64, torch.float32) if dtype in sound]
    has_backward = any(map(_runs.is_gradient, replay.baseline))
    for argument in call.arguments if dtypes and has_backward and not replay.unsteady else []:
        if replay.inputs[argument.number].requires_grad:
            run = partial(_against_finite_differences, replay, argument.number, dtypes)
            yield _trial(f"{argument.name} is varied", run, Cause.BACKWARD, True, argument.name)


def _all(replay: Replay, done: list[Verdict]) -> Iterator[Trial]:
    """A later process takes what the first trials have learned from their verdicts."""
    run = partial(_as_called, replay)
    yield _trial("as it was called", run, Cause.CALL, True, shows=lambda: replay.mutates)
    if done[0].status != Status.PASSED:
        return
    replay.mutates = done[0].shown
    yield Trial("contiguous copies", partial(_takes_contiguous_copies, replay))
    if done[1].status != Status.PASSED:  # It wants the layouts that it was given.
        replay.pinned = set(replay.odd)

    def unsteady() -> frozenset[str]:
        return replay.unsteady

    run = partial(_on_poisoned_memory, replay)
    yield _trial("new memory holds NaN", run, Cause.UNWRITTEN, True, shows=unsteady)
    replay.unsteady = done[2].shown or frozenset()
    yield _trial("it runs twice", partial(_again, replay), Cause.RACE, True, shows=unsteady)
    replay.unsteady = done[3].shown or replay.unsteady
    if not replay.unsteady >= replay.baseline.keys():
        if not replay.unsteady:
            yield _trial("as it was called", partial(not_finite, replay), Cause.NOT_FINITE, True)
        yield from _variations(replay, done)


def _out_of_time() -> Iterator[Difference]:
    raise Skip(f"its trials were ended after {SECONDS_FOR_A_CALL} s. Use smaller inputs")


def plan(
    case: Case, skipped: Collection[Cause], deadline: float, done: list[Verdict]
) -> Iterator[Trial]:
    """The first trials always run, as the later ones need what they learn."""
    with _precision.full_precision():  # Also for what is computed between the trials.
        trials = enumerate(_all(Replay.of(case), done))
        wanted = (trial for n, trial in trials if n < 4 or trial.about.cause not in skipped)
        for number, trial in enumerate(wanted):
            if number >= max(len(done), 1) and time.monotonic() > deadline:
                yield _trial("the rest", _out_of_time, Cause.CALL)
                return
            yield trial
