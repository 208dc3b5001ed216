"""Checks that compare the values of two runs."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.base.difference import Difference
from gridkit.testing import _layouts, _other_dtypes, _rounding, _runs
from gridkit.testing._layouts import Layout, contiguous
from gridkit.testing._runs import Results
from gridkit.testing._subject import Run, Skip, Subject, Trial, Unsupported, with_values, wrong

_CPU = torch.device("cpu")


def _not_random(subject: Subject) -> None:
    if subject.random:
        raise Skip("random numbers differ between such runs")


def _shared_with_reference(subject: Subject, expected: Run, inputs: Any) -> Run:
    """A reference has parameters and buffers of its own, and need not write to its arguments."""
    written = _runs.outputs_in(subject.protected(lambda *_: ())(*inputs))
    for name in list(expected):
        before = written.get(name)
        unwritten = before is not None and torch.equal(before.cpu().to_dense(), expected[name])
        if unwritten or name.startswith(("gradient of", "buffer")):
            del expected[name]
    return expected


def _against_reference(subject: Subject) -> Iterator[Difference]:
    found = subject.baseline
    if subject.reference is None:
        raise Skip("no reference was given")
    expected = subject.evaluate(subject.reference)
    yield from subject.compare(found, _shared_with_reference(subject, expected, subject.inputs))


def _against_cpu(subject: Subject) -> Iterator[Difference]:
    if subject.gpu is None:
        raise Skip("no GPU")
    _not_random(subject)
    on_gpu = subject.attempt(device=subject.gpu)
    yield from subject.compare(on_gpu, subject.attempt(device=_CPU))


def not_finite(subject: Subject) -> Iterator[Difference]:
    """NaN agrees with NaN, so a result that holds nothing else would pass every comparison."""
    if not all(x.to_dense().isfinite().all() for x in subject.tensors):
        return
    floats = {
        name: x
        for name, x in subject.baseline.items()
        if x.numel() and (x.is_floating_point() or x.is_complex()) and not _runs.is_gradient(name)
    }
    none_is_finite = not any(x.isfinite().any() for x in floats.values())
    for name, x in floats.items():
        if none_is_finite or x.isnan().all():
            yield wrong(f"the inputs are finite, and no element of {name} is")


def values(subject: Subject) -> Iterator[Trial]:
    yield Trial("against the reference", partial(_against_reference, subject))
    is_on_gpu = subject.device.type == "cuda"
    yield Trial("CUDA against the CPU", partial(_against_cpu, subject), may_lack_the_path=is_on_gpu)
    given = {x.dtype for x in subject.tensors if x.is_floating_point()}
    if subject.strict or not given:
        return
    for dtype in _runs.FLOATS:
        if dtype not in given:
            yield Trial(f"in {dtype}", partial(_other_dtypes.differences, subject, dtype))


def _whatever_the_ties(results: Results) -> Results:
    """Of equal items any may be chosen. Where they share memory, any may get their gradient."""
    kept = {}
    for name, x in results.items():
        if x.is_floating_point() or x.is_complex():
            is_summed = _runs.is_gradient(name) and x.dim() > 0
            kept[name] = x.sum(0) if is_summed else x
    return kept


def _inputs_laid_out(subject: Subject, other: Layout, plain: Layout) -> Iterator[Difference]:
    _not_random(subject)
    if other is not _layouts.expanded:
        yield from subject.in_layout(other)
        return
    if subject.mutates:
        raise Skip("an expanded tensor cannot be written to")
    expected = subject.attempt(layout=plain).after(_whatever_the_ties)
    yield from subject.compare(subject.attempt(layout=other).after(_whatever_the_ties), expected)


def _one_input_permuted(subject: Subject, chosen: int) -> Iterator[Difference]:
    """A kernel that walks all its inputs in the order of one passes while they are alike."""
    _not_random(subject)
    yield from subject.in_layout({chosen: _layouts.permuted})


def _gradients_laid_out(subject: Subject, other: Layout, plain: Layout) -> Iterator[Difference]:
    if not any(_runs.is_gradient(name) for name in subject.baseline):
        raise Skip("no input requires a gradient")
    expected = subject.baseline if plain is contiguous else subject.attempt(gradient=plain)
    yield from subject.compare(subject.attempt(gradient=other), expected)


def _all_strided(subject: Subject) -> Iterator[Difference]:
    found = subject.evaluate(device=subject.gpu, layout=_layouts.strided, gradient=_layouts.strided)
    yield from subject.compare(found, subject.baseline)


def layout(subject: Subject) -> Iterator[Trial]:
    if subject.strict:  # All at once, as nothing needs to be told apart.
        yield Trial("strided inputs and gradients", partial(_all_strided, subject))
        return
    for words, laid_out in (("inputs", _inputs_laid_out), ("gradients", _gradients_laid_out)):
        for other, plain in _layouts.LAYOUTS:
            case = f"{other.__name__.replace('_', '-')} {words}"
            yield Trial(case, partial(laid_out, subject, other, plain))
    matrices = [n for n, x in enumerate(subject.tensors) if x.dim() > 1]
    for n in matrices if len(matrices) > 1 else []:
        yield Trial(f"only tensor {n} permuted", partial(_one_input_permuted, subject, n))


def _again(subject: Subject) -> Iterator[Difference]:
    first = subject.evaluate(seeded=subject.random)
    yield from subject.compare(subject.evaluate(seeded=subject.random), first)


def _interleaved(subject: Subject) -> Iterator[Difference]:
    """As when a layer is used twice. Results and saved tensors must not share a static buffer."""
    op, inputs = with_values(
        subject.op, subject.inputs, partial(_rounding.nudged, size=0.5, seed=0)
    )

    def another_call() -> None:
        with contextlib.suppress(Unsupported):
            subject.attempt(op, inputs=inputs)

    expected = subject.evaluate()
    yield from subject.compare(subject.evaluate(meanwhile=another_call), expected)


def _poisoned(subject: Subject) -> Iterator[Difference]:
    # In this mode torch.empty fills its result with NaN, so memory that is never written shows.
    with _runs.deterministic(warn_only=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = subject.attempt(device=subject.gpu if subject.strict else None)
    yield from subject.compare(found, subject.baseline)


def repeat(subject: Subject) -> Iterator[Trial]:
    if not subject.strict:
        yield Trial("a second run", partial(_again, subject))
        yield Trial("another call before the backward pass", partial(_interleaved, subject))
    yield Trial("deterministic mode, where new memory is NaN", partial(_poisoned, subject))


def _unchanged(subject: Subject) -> Iterator[Difference]:
    for inputs in (subject.detached_inputs(), subject.inputs):
        op, args = _runs.prepare(subject.op, inputs)
        _runs.run(subject.protected(op), args)
        for n, (given, used) in enumerate(zip(inputs, args, strict=True)):
            if n in subject.mutates:
                continue
            pairs = zip(_runs.tensors_in(given), _runs.tensors_in(used), strict=True)
            for before, after in pairs:
                difference = _rounding.difference(
                    f"input {n}", after.to_dense(), before.to_dense(), _rounding.EXACT
                )
                if not difference.ok:
                    cure = f"If it should, pass mutates={n}"
                    yield wrong(f"it wrote to an input: {difference.worst}. {cure}")
                    return


def _gradient_unchanged(subject: Subject) -> Iterator[Difference]:
    given: list[tuple[Tensor, Tensor]] = []

    def watched(gradient: Tensor) -> Tensor:
        given.append((gradient, gradient.clone()))
        return gradient

    subject.evaluate(gradient=watched)
    if not given:
        raise Skip("no input requires a gradient")
    for after, before in given:
        yield _rounding.difference("the gradient it was given", after, before, _rounding.EXACT)


def inputs_unchanged(subject: Subject) -> Iterator[Trial]:
    yield Trial("forward and backward", partial(_unchanged, subject), looks_for_writes=True)
    yield Trial("the incoming gradient", partial(_gradient_unchanged, subject))


def without_rows(subject: Subject) -> Iterator[Difference]:
    sized = [x for x in subject.tensors if x.dim() > 0]
    if not sized:
        raise Skip("no input has an axis")

    def emptied(x: Tensor) -> Tensor:
        shares_rows = x.dim() > 0 and len(x) == len(sized[0]) and x.layout == torch.strided
        return x.detach()[:0].requires_grad_(x.requires_grad) if shares_rows else x

    try:
        subject.attempt(inputs=pytree.tree_map_only(Tensor, emptied, list(subject.inputs)))
    except Unsupported as refusal:
        # Reading an element that is not there is a crash, unless an input of indices asked for it.
        tripped = "out of bounds" in str(refusal) or "out of range" in str(refusal)
        if not (tripped and all(x.is_floating_point() for x in subject.tensors)):
            raise
        yield wrong(str(refusal))
    if subject.device.type == "cuda":
        torch.ones(1, device=subject.device).item()  # Raises what an empty launch left behind.


def empty(subject: Subject) -> Iterator[Trial]:
    yield Trial("a first axis of size 0", partial(without_rows, subject))
