"""Checks of the dtypes that an operator returns."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.base.difference import Difference
from gridkit.testing import _runs
from gridkit.testing._subject import Run, Skip, Subject, Trial, wrong


def _detached(subject: Subject, dtype: torch.dtype | None = None) -> list[object]:
    if not any(x.is_floating_point() for x in subject.tensors):
        raise Skip("no input is a float")

    def convert(x: Tensor) -> Tensor:
        return x.detach().to(dtype if dtype and x.is_floating_point() else x.dtype)

    inputs: list[object] = pytree.tree_map_only(Tensor, convert, list(subject.inputs))
    return inputs


def _given(subject: Subject, dtype: torch.dtype) -> Iterator[Difference]:
    expected = subject.output_dtype or dtype
    inputs = _detached(subject)
    with subject.may_refuse():
        op, args = _runs.prepare(subject.op, inputs, dtype=dtype)
        with torch.random.fork_rng([subject.device] if subject.device.type == "cuda" else []):
            results = _runs.held_by(op(*args))
    for name, result in _runs.outputs_in(results).items():
        if result.is_floating_point() and result.dtype != expected:
            yield wrong(f"{name} is {result.dtype}, expected {expected}")


def dtype(subject: Subject) -> Iterator[Trial]:
    for given in _runs.FLOATS:
        yield Trial(f"{given} inputs", partial(_given, subject, given))


def _in_mode(
    subject: Subject, inputs: list[object], training: bool, low: torch.dtype | None = None
) -> Run:
    """Training has gradients on, and evaluation has them off. Parameters are float32."""
    op = subject.op
    if isinstance(op, torch.nn.Module):
        op = _runs.copy_of(op).float().train(training)
    wants = iter(x.requires_grad and training for x in subject.tensors)
    leaves = pytree.tree_map_only(Tensor, lambda x: x.detach().requires_grad_(next(wants)), inputs)

    @contextlib.contextmanager
    def mode() -> Iterator[None]:
        cast = torch.autocast(subject.device.type, low) if low else contextlib.nullcontext()
        with torch.set_grad_enabled(training), cast:
            yield

    return subject.evaluate(op, inputs=leaves, context=mode)


def _under_autocast(subject: Subject, low: torch.dtype, given: torch.dtype) -> Iterator[Difference]:
    inputs = _detached(subject, given)
    # It need not take under autocast what it refuses without.
    subject.attempt(dtype=given)
    train = _in_mode(subject, inputs, training=True, low=low)
    evaluation = _in_mode(subject, inputs, training=False, low=low)
    for name, result in evaluation.items():
        if name in train and result.dtype != train[name].dtype:
            yield wrong(f"{name} is {train[name].dtype} in train and {result.dtype} in eval")
            return
    in_float32 = _detached(subject, torch.float32)
    plain_train = _in_mode(subject, in_float32, training=True)
    plain_evaluation = _in_mode(subject, in_float32, training=False)
    # Dropout and batch normalisation differ between the modes without autocast too.
    if all(difference.ok for difference in subject.compare(plain_train, plain_evaluation)):
        yield from subject.compare(train, evaluation, precision=str(low).removeprefix("torch."))


def autocast(subject: Subject) -> Iterator[Trial]:
    for low in (torch.float16, torch.bfloat16):
        for given in (torch.float32, low):
            yield Trial(
                f"{given} inputs, autocast to {low}", partial(_under_autocast, subject, low, given)
            )
