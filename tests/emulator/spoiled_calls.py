"""Spoils recorded calls of the operators and runs them. test_bounds.py starts it under ASan."""

import faulthandler
import json
import math
import random
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch import Tensor

import gridkit.sparse  # noqa: F401  It defines operators.
from gridkit.base import limits
from gridkit.build import loader
from gridkit.grid import _chamfer
from gridkit.native import binaries

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int32, torch.int64, torch.uint8]
EXTREMES = [2**31 - 1, -(2**31), 2**31, 2**32 + 1, 2**40, 2**63 - 1, -(2**63)]

# What torch's own indexing says on the CPU. On a GPU the same fault is a device-side assert.
WOULD_ABORT_A_GPU = re.compile(
    r"out of bounds for dimension \d+ with size [1-9]|index out of range in self"
    r"|INDICES element is out of DATA|self indexing axis dim should be positive"
)


def resized(tensor, axis, size):
    """Cut short, or lengthened with repeats of what it holds."""
    if tensor.numel() == 0:
        return tensor.new_zeros(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def other_size(rng, size):
    return max(0, rng.choice([0, 1, size // 2, size - 1, size + 1, size + 33, 2 * size]))


def sizes_in(args):
    return sorted({size for arg in args if isinstance(arg, Tensor) for size in arg.shape})


def fewer_rows(rng, tensor):
    """What a size that was frozen in a graph leads to."""
    return resized(tensor, 0, rng.randrange(len(tensor))) if tensor.shape[:1] > (0,) else tensor


def other_shape(rng, tensor):
    if tensor.dim() == 0:
        return tensor.repeat(3)
    axis = rng.randrange(tensor.dim())
    if rng.random() < 0.7:
        return resized(tensor, axis, other_size(rng, tensor.shape[axis]))
    # An empty tensor can claim any size on its other axes.
    vast = list(tensor.shape)
    vast[rng.randrange(tensor.dim())] = rng.choice([2**31, 2**40])
    vast[axis] = 0
    return rng.choice(
        [
            tensor.flatten,
            lambda: tensor.new_zeros(()),
            lambda: tensor.unsqueeze(axis),
            lambda: tensor.sum(axis, dtype=tensor.dtype),
            lambda: tensor.transpose(0, axis),
            lambda: tensor.new_empty(len(tensor), 0),
            lambda: tensor.new_empty(vast),
        ]
    )()


def other_contents(rng, tensor, sizes):
    if tensor.is_floating_point():
        values = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 1.001, 3e9, -1e30]
    else:
        values = [-2, -1, 0, *sizes, *(size + 1 for size in sizes), *EXTREMES]
    spoiled = tensor.flatten().clone()
    chosen = torch.rand(len(spoiled)) < rng.choice([0.05, 0.5, 1])
    source = torch.tensor(rng.sample(values, rng.choice([1, 3])))
    spoiled[chosen] = source[torch.randint(len(source), [int(chosen.sum())])].to(tensor.dtype)
    return spoiled.view(tensor.shape)


def other_strides(rng, tensor):
    if tensor.numel() == 0 or tensor.dim() == 0:
        return tensor
    axis = rng.randrange(tensor.dim())
    if rng.random() < 0.5:
        return tensor.narrow(axis, 0, 1).clone().expand(tensor.shape)
    return tensor.transpose(axis, -1).contiguous().transpose(axis, -1)


def other_number(rng, number):
    if isinstance(number, bool):
        return not number
    if isinstance(number, float):
        return rng.choice([0.0, -1.0, 1e-40, 1e300, math.inf, math.nan])
    return rng.choice([0, -1, 1, 2, number - 1, number + 1, 2 * number, rng.choice(EXTREMES)])


def other_list(rng, numbers):
    if not numbers or rng.random() < 0.4:
        return rng.choice([[], numbers[:-1], numbers[3:], [*numbers, 1], numbers * 2 or [0] * 27])
    at = rng.randrange(len(numbers))
    return [*numbers[:at], other_number(rng, numbers[at]), *numbers[at + 1 :]]


def other_argument(rng, arg, kind, args):
    if arg is None:
        if "Tensor" in kind:
            return rng.choice([other for other in args if isinstance(other, Tensor)])
        return other_list(rng, [4, 4, 4]) if "List" in kind else other_number(rng, 2)
    if "Optional" in kind and rng.random() < 0.1:
        return None
    if isinstance(arg, Tensor):
        return rng.choices(
            [
                lambda: fewer_rows(rng, arg),
                lambda: other_shape(rng, arg),
                lambda: other_contents(rng, arg, sizes_in(args)),
                lambda: other_strides(rng, arg),
                lambda: arg.to(rng.choice(DTYPES)),
            ],
            weights=[2, 4, 4, 1, 1],
        )[0]()
    if isinstance(arg, list):
        return other_list(rng, arg)
    if isinstance(arg, torch.dtype):
        return rng.choice(DTYPES)
    return other_number(rng, arg) if isinstance(arg, int | float) else arg


def resized_throughout(rng, args):
    """One size changes wherever it occurs, which gets past the checks of shapes."""
    size = rng.choice(sizes_in(args) or [0])
    new, changed = other_size(rng, size), []
    if any(arg.shape.count(size) > 2 for arg in args if isinstance(arg, Tensor)):
        new = min(new, size + 1)  # A large cube takes the emulator seconds.
    for arg in args:
        for axis in range(arg.dim() if isinstance(arg, Tensor) else 0):
            arg = resized(arg, axis, new) if arg.shape[axis] == size else arg
        changed.append(arg)
    return changed


def is_float(arg):
    return isinstance(arg, Tensor) and arg.is_floating_point()


def spoiled(rng, operator, args):
    dtype = rng.choice([torch.float32, *FLOATS])
    args = [arg.to(dtype) if is_float(arg) else arg for arg in args]
    if rng.random() < 0.3:
        args = resized_throughout(rng, args)
        changes = rng.choice([0, 1])
    else:
        changes = rng.choice([1, 1, 2])
    before = list(args)
    for at in rng.sample(range(len(args)), min(changes, len(args))):
        args[at] = other_argument(rng, args[at], str(operator._schema.arguments[at].type), before)
    return args


def outcome(operator, args):
    """Forward and backward. Whatever is not a result or a refusal ends the process."""
    leaves = [arg.detach().requires_grad_() if is_float(arg) else arg for arg in args]
    ran = False
    try:
        result = operator(*leaves)
        ran = True
        first = result[0] if isinstance(result, tuple | list) else result
        if first.requires_grad:
            first.backward(torch.ones_like(first))
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        if WOULD_ABORT_A_GPU.search(str(error)):
            raise
    return "ran" if ran else "refused"


def described(arg):
    return f"{arg.dtype}{list(arg.shape)}" if isinstance(arg, Tensor) else repr(arg)


def main(binary, recorded, seed, rounds):
    """Makes `rounds` calls for each argument, and prints how many ran and were refused."""
    kernels = loader.load_file(Path(binary))
    binaries.cpu = lambda: kernels
    limits.memory = lambda: 0  # A result of more than 256 MiB is refused.
    _chamfer._trees_pay = lambda batch, one, other: max(one, other) >= 100
    torch.set_num_threads(1)
    counts = defaultdict(Counter)
    for name, calls in torch.load(recorded).items():
        operator = getattr(torch.ops.gridkit, name).default
        for number in range(int(rounds) * len(calls[0])):
            rng = random.Random(f"{seed} {name} {number}")
            torch.default_generator.manual_seed(rng.getrandbits(32))
            args = spoiled(rng, operator, rng.choice(calls))
            print("Calling", name, *map(described, args), file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(120, exit=True)
            torch._C._set_deterministic_algorithms(rng.random() < 0.3)
            counts[name][outcome(operator, args)] += 1
            torch._C._set_deterministic_algorithms(False)
    print(json.dumps(counts))
