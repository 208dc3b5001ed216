"""Checks that compare the values of two runs."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.testing import _layouts, _runs
from gridkit.testing._layouts import Layout, contiguous
from gridkit.testing._subject import Skip, Subject, Trial, Unsupported, wrong
from gridkit.toolchain.difference import Difference

_CPU = torch.device("cpu")


def _not_random(subject: Subject) -> None:
    if subject.random:
        raise Skip("random numbers differ between such runs")


def _against_reference(subject: Subject) -> Iterator[Difference]:
    found = subject.baseline
    if subject.reference is None:
        raise Skip("no reference was given")
    yield from subject.compare(found, subject.evaluate(subject.reference))


def _against_cpu(subject: Subject) -> Iterator[Difference]:
    if subject.gpu is None:
        raise Skip("no GPU")
    _not_random(subject)
    on_gpu = subject.attempt(device=subject.gpu)
    yield from subject.compare(on_gpu, subject.attempt(device=_CPU))


def _in_dtype(subject: Subject, dtype: torch.dtype) -> Iterator[Difference]:
    """Against float32 or the example's dtype, on values that every dtype holds exactly."""
    _not_random(subject)

    def coarse(x: Tensor) -> Tensor:
        rounded = x.detach().bfloat16().half() if x.is_floating_point() else x.detach()
        return rounded.to(x.dtype)

    inputs = pytree.tree_map_only(Tensor, coarse, list(subject.inputs))
    found = subject.attempt(inputs=inputs, dtype=dtype)
    for name, wanted in subject.attempt(inputs=inputs).items():
        if not wanted.is_floating_point() or name not in found or found[name].shape != wanted.shape:
            continue
        # Low precision may ruin some elements of a sound operator, but not most of them.
        ours, theirs = found[name].double(), wanted.double()
        # Only values that float16 holds at its full precision are counted.
        counted = theirs.isfinite() & (theirs != 0) & (theirs.abs() < 6e4) & (theirs.abs() > 1e-4)
        far = ~((ours - theirs).abs() <= 0.5 * theirs.abs() + 0.05 * _runs.largest(wanted))
        if counted.sum() >= 4 and far[counted].double().mean() > 0.4:
            yield _runs.beyond_rounding(name, found[name], wanted, 0)


def values(subject: Subject) -> Iterator[Trial]:
    yield Trial("against the reference", partial(_against_reference, subject))
    yield Trial("CUDA against the CPU", partial(_against_cpu, subject))
    given = {x.dtype for x in subject.tensors if x.is_floating_point()}
    if subject.strict or not given:
        return
    for dtype in _runs.FLOATS:
        if dtype not in given:
            yield Trial(f"in {dtype}", partial(_in_dtype, subject, dtype))


def _inputs_laid_out(subject: Subject, other: Layout, plain: Layout) -> Iterator[Difference]:
    _not_random(subject)
    if other is _layouts.expanded and subject.mutates:
        raise Skip("an expanded tensor cannot be written to")
    expected = subject.baseline if plain is contiguous else subject.attempt(layout=plain)
    yield from subject.compare(subject.attempt(layout=other), expected)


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


def _again(subject: Subject) -> Iterator[Difference]:
    first = subject.evaluate(seeded=subject.random)
    yield from subject.compare(subject.evaluate(seeded=subject.random), first)


def _poisoned(subject: Subject) -> Iterator[Difference]:
    # In this mode torch.empty fills its result with NaN, so memory that is never written shows.
    with _runs.deterministic(warn_only=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = subject.attempt(device=subject.gpu if subject.strict else None)
    yield from subject.compare(found, subject.baseline)


def repeat(subject: Subject) -> Iterator[Trial]:
    if not subject.strict:
        yield Trial("a second run", partial(_again, subject))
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
                difference = _runs.beyond_rounding(
                    f"input {n}", after.to_dense(), before.to_dense(), 0
                )
                if not difference.ok:
                    yield wrong(f"it wrote to {difference.worst}. If it should, pass mutates={n}")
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
        yield _runs.beyond_rounding("the gradient it was given", after, before, 0)


def inputs_unchanged(subject: Subject) -> Iterator[Trial]:
    yield Trial("forward and backward", partial(_unchanged, subject), looks_for_writes=True)
    yield Trial("the incoming gradient", partial(_gradient_unchanged, subject))


def _without_rows(subject: Subject) -> Iterator[Difference]:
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
        if not (tripped and all(x.is_floating_point() for x in sized)):
            raise
        yield wrong(str(refusal))
    if subject.device.type == "cuda":
        torch.ones(1, device=subject.device).item()  # Raises what an empty launch left behind.


def empty(subject: Subject) -> Iterator[Trial]:
    yield Trial("a first axis of size 0", partial(_without_rows, subject))
