"""torch's own OpInfo samples, on which an alarm is false unless torch is at fault."""

import random
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.base import child
from gridkit.testing import CrossCheckError, check_op, cross_check
from gridkit.testing._layouts import permuted, strided

# What no sound checker could pass, by the start of the operator's name.
EXCLUDED = {
    r"(new_)?empty.*": "returns uninitialised memory",
    r"as_strided.*|resize_.*": "reads the storage, whatever the strides",
    r"jiterator.*": "needs a GPU",
}
# What a user declares to check_op.
_RANDOM = re.compile(
    r".*(dropout|rrelu|fractional_max_pool|attention|rand|lowrank).*|bernoulli|multinomial|normal.*"
    r"|uniform|cauchy|exponential|geometric|log_normal"
)
_IN_PLACE = re.compile(r"cauchy|exponential|geometric|log_normal|normal.in_place|uniform")
_RUNNING_STATISTICS = re.compile(r".*(batch|instance)_norm.*")
_OUTPUT_DTYPES = {
    "float_power": torch.float64,
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "linspace": torch.float32,
    "logspace": torch.float32,
}


@dataclass(frozen=True)
class Sample:
    function: Callable[..., Any]
    tensors: list[Tensor]
    declared: dict[str, Any]  # To check_op.


def operators() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    # What torch imports at first use is imported once, and not in each fork.
    with cross_check():
        check_op(torch.sin, (torch.rand(2, requires_grad=True),), isolate=False)
    return list(op_db)


def exclusion(info: Any) -> str:
    return next((why for names, why in EXCLUDED.items() if re.fullmatch(names, info.name)), "")


def samples(
    info: Any, dtype: torch.dtype, count: int, seed: int, wrapped: bool
) -> Iterator[Sample]:
    """Drawn at random. `wrapped` applies what the OpInfo itself says that a gradient check needs.

    That makes an input symmetric where it must be, and drops the arbitrary signs of factors.
    """
    if not info.supports_dtype(dtype, "cpu"):
        return
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(seed)
    drawn = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False))
    for sample in random.Random(f"{seed}{info.full_name}").sample(drawn, min(count, len(drawn))):
        yield _as_function(info, sample, wrapped)


def _as_function(info: Any, sample: Any, wrapped: bool) -> Sample:
    leaves, tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

    def function(*tensors: Tensor) -> Any:
        given = dict(zip(positions, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(n, x) for n, x in enumerate(leaves)], tree)
        if not wrapped:
            return info.op(*args, **kwargs)
        return sample.output_process_fn_grad(info.gradcheck_wrapper(info.op, *args, **kwargs))

    tensors = [leaves[n].detach().requires_grad_(leaves[n].requires_grad) for n in positions]
    written = [0] if _IN_PLACE.fullmatch(info.full_name) else []
    if _RUNNING_STATISTICS.fullmatch(info.name):
        written = [n for n, x in enumerate(tensors) if not x.requires_grad]
    # The dtype that a backward kernel is given is that of its input.
    asked_for = (x for x in leaves if isinstance(x, torch.dtype) and "backward" not in info.name)
    declared = {
        "random": bool(_RANDOM.fullmatch(info.name)),
        "mutates": written,
        "output_dtype": next(asked_for, _OUTPUT_DTYPES.get(info.name)),
    }
    return Sample(function, tensors, declared)


def alarms_of_check_op(sample: Sample) -> list[str] | None:
    """None if it has no tensor to check."""
    if not sample.tensors:
        return None
    report = check_op(sample.function, sample.tensors, **sample.declared)
    return [f"{failure.check}, {failure.case}: {failure.detail}" for failure in report.failures]


def alarms_of_cross_check(sample: Sample, scale: float) -> list[str] | None:
    """Forward and backward, in two layouts. None if torch refuses both, or nothing was compared."""
    checked = 0
    for layout in (permuted, strided):
        tensors = []
        for x in sample.tensors:
            values = x.detach() * scale if x.is_floating_point() and scale != 1 else x.detach()
            laid_out = layout(values) if x.layout == torch.strided else values
            tensors.append(laid_out.requires_grad_(x.requires_grad))
        try:
            with tempfile.TemporaryDirectory() as folder, cross_check(folder) as counts:
                _forward_and_backward(sample.function, tensors, layout)
        except CrossCheckError as error:
            return [str(error).splitlines()[0]]
        except Exception as error:
            if _is_from_the_checker(error):
                return [f"cross_check itself raised {error!r}"]
        checked += counts.checked
    return [] if checked else None


def _is_from_the_checker(error: Exception) -> bool:
    frame = error.__traceback__
    while frame:
        if frame.tb_frame.f_code.co_name == "disagreement":
            return True
        frame = frame.tb_next
    return False


def _forward_and_backward(function: Callable[..., Any], tensors: list[Tensor], layout: Any) -> None:
    results = pytree.tree_leaves(function(*tensors))
    results = [x.to_dense() for x in results if isinstance(x, Tensor) and x.requires_grad]
    if results:
        torch.autograd.backward(results, [layout(torch.randn_like(x)) for x in results])


# cross_check's cases. Scaled inputs may be invalid, and torch then refuses them or returns NaN.
_CASES = [(torch.float32, 1.0), (torch.float32, 1e-6), (torch.float32, 1e4), (torch.float64, 1.0)]
_CASES += [(torch.float16, 1.0), (torch.bfloat16, 1.0), (torch.complex64, 1.0), (torch.int64, 1.0)]


def _alarms(info: Any, checker: str, count: int, seed: int) -> Iterator[tuple[str, list[str]]]:
    """For each sample that was checked, its description and its alarms."""
    for_check_op = checker == "check_op"
    for n, (dtype, scale) in enumerate(_CASES[:1] if for_check_op else _CASES):
        for sample in samples(info, dtype, count, seed * len(_CASES) + n, wrapped=for_check_op):
            found = (
                alarms_of_check_op(sample) if for_check_op else alarms_of_cross_check(sample, scale)
            )
            if found is not None:
                yield f"{dtype} times {scale:g}, {[list(x.shape) for x in sample.tensors]}", found


Found = list[tuple[str, list[str]]]


def _each(infos: list[Any], checker: str, count: int, seed: int, tell: child.Tell) -> None:
    for info in infos:
        tell("an operator", list(_alarms(info, checker, count, seed)))


def alarms(infos: list[Any], checker: str, count: int, seed: int) -> Iterator[Found]:
    """For each operator in turn. In a fork, as some of torch's operators crash."""
    done = 0
    while done < len(infos):
        first = done
        for found in child.follow(partial(_each, infos[done:], checker, count, seed), 600):
            done += 1
            yield found
        if done == first:  # Otherwise an earlier operator may have damaged the heap.
            done += 1
            yield [("a sample", ["the process crashed or hung"])]
