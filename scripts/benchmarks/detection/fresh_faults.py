"""Faults in other kernels, written once the checkers were tuned. Tuning on these spends them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detection.kernels import RANDOM, SIXTEEN_BITS, Fault, Kernel, except_at, read, wide


def _unit(x: Tensor) -> Tensor:
    """So that a curve is met in its interesting part at every scale. It counts as a constant."""
    return torch.tensor(10.0) ** wide(x.detach()).abs().mean().log10().round().clamp(min=-9)


def _softmax(x: Tensor) -> Tensor:
    return (wide(x) / _unit(x)).softmax(1).to(x.dtype)


def _softmax_backward(g: Tensor, x: Tensor, axis: int = 1, share: float = 1) -> tuple[Tensor]:
    y = wide(_softmax(x))
    return ((y * (g - share * (g * y).sum(axis, keepdim=True)) / _unit(x)).to(x.dtype),)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return (x * F.silu(wide(gate) / _unit(gate))).to(x.dtype)


def _gated_backward(g: Tensor, x: Tensor, gate: Tensor, bend: float = 1) -> tuple[Tensor, Tensor]:
    z = wide(gate) / _unit(gate)
    slope = z.sigmoid() * (1 + bend * z * (1 - z.sigmoid())) / _unit(gate)
    return (g * F.silu(z)).to(x.dtype), (wide(g) * x * slope).to(x.dtype)


def _conv(x: Tensor, weight: Tensor, padding: str = "constant") -> Tensor:
    return F.conv1d(F.pad(wide(x), (1, 1), padding), wide(weight)).to(x.dtype)


def _conv_backward(g: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    of_weight = torch.einsum("bon,bink->oik", wide(g), F.pad(wide(x), (1, 1)).unfold(2, 3, 1))
    return _conv(g, weight.transpose(0, 1).flip(2)), of_weight.to(x.dtype)


def _taps(x: Tensor, shift: float = 0) -> Tensor:
    """The matrix of a linear interpolation from the last axis to 41 places."""
    places = torch.linspace(0, x.shape[-1] - 1, 41, dtype=torch.float64) + shift
    return (1 - (places - torch.arange(x.shape[-1])[:, None]).abs()).clamp(min=0).to(x.dtype)


def _windows(x: Tensor) -> Tensor:
    return torch.unflatten(x, 1, (-1, 4))


def _pool_backward(g: Tensor, x: Tensor, chosen: Tensor | None = None) -> tuple[Tensor]:
    chosen = _windows(x).argmax(2) if chosen is None else chosen
    return ((F.one_hot(chosen, 4) * g[..., None]).flatten(1),)


def _scan(x: Tensor) -> Tensor:
    return wide(x).cumsum(1).to(x.dtype)


def _squared_error_backward(g: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    of_x = (2 * wide(g) * (wide(x) - y) / x.numel()).to(x.dtype)
    return of_x, -of_x


def _normalise(x: Tensor, running: Tensor) -> Tensor:
    running.lerp_(x.var(0).sqrt(), 0.1)
    return x - x.mean(0)


def _biased_statistics(x: Tensor, running: Tensor) -> Tensor:
    running.lerp_(x.var(0, correction=0).sqrt(), 0.1)
    return x - x.mean(0)


def _statistics_of_raw_memory(x: Tensor, running: Tensor) -> Tensor:
    running.lerp_(read(x).var(0).sqrt(), 0.1)
    return x - x.mean(0)


def _centred_in_place(x: Tensor, running: Tensor) -> Tensor:
    return x.data.copy_(_normalise(x, running)).clone()


def _stale_carry(x: Tensor) -> Tensor:
    """Now and then a row's second block starts before the first has finished."""
    early = torch.rand(len(x), 1, generator=RANDOM) < 0.1
    return torch.where(early, torch.cat([_scan(part) for part in x.split(128, 1)], 1), _scan(x))


def _border_unwritten(x: Tensor, weight: Tensor) -> Tensor:
    result = _conv(x, weight)
    out = torch.empty(result.shape, dtype=x.dtype)
    out[..., :-1] = result[..., :-1]
    return out


def _unwritten_losers(g: Tensor, x: Tensor) -> tuple[Tensor]:
    out = torch.empty(_windows(x).shape, dtype=x.dtype)
    return (out.scatter_(2, _windows(x).argmax(2, keepdim=True), g[..., None]).flatten(1),)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


SOFTMAX = Kernel([(45, 45)], _softmax, _softmax_backward)
GATED = Kernel([(19, 35), (19, 35)], _gated, _gated_backward)
CONV = Kernel([(3, 5, 27), (5, 5, 3)], _conv, _conv_backward)
RESIZE = Kernel([(9, 14)], lambda x: x @ _taps(x), lambda g, x: (g @ _taps(x).T,))
POOL = Kernel([(15, 52)], lambda x: _windows(x).amax(2), _pool_backward)
SCAN = Kernel([(7, 200)], _scan, lambda g, x: (_scan(g.flip(1)).flip(1),))
SQUARED_ERROR = Kernel(
    [(130, 77), (130, 77)],
    lambda x, y: (wide(x) - y).square().mean().to(x.dtype),
    _squared_error_backward,
)
NORMALISE = Kernel([(24, 10), (10,)], _normalise, mutates=(1,))

FAULTS = [
    Fault("softmax ignores strides", SOFTMAX, lambda x: _softmax(read(x))),
    Fault("softmax over the wrong axis", SOFTMAX, lambda x: _softmax(x.T).T),
    Fault(
        "softmax sums one warp only",
        SOFTMAX,
        lambda x: _softmax(x) / _softmax(x)[:, :32].sum(1, keepdim=True),
    ),
    Fault(
        "softmax's sum term missing", SOFTMAX, backward=lambda g, x: _softmax_backward(g, x, 1, 0)
    ),
    Fault("softmax's sum over rows", SOFTMAX, backward=lambda g, x: _softmax_backward(g, x, 0)),
    Fault("softmax returns float32", SOFTMAX, lambda x: _softmax(x.float()), dtypes=SIXTEEN_BITS),
    Fault("gate's offset ignored", GATED, lambda x, z: _gated(x, read(z, z.stride(), 0))),
    Fault("gate and value swapped", GATED, lambda x, z: _gated(z, x)),
    Fault("gate's slope lacks a term", GATED, backward=lambda g, x, z: _gated_backward(g, x, z, 0)),
    Fault("no gradient for the gate", GATED, backward=lambda *a: (_gated_backward(*a)[0], None)),
    Fault(
        "saved gate read as contiguous",
        GATED,
        backward=lambda g, x, z: _gated_backward(g, x, read(z)),
    ),
    Fault(
        "last three channels skipped in float16",
        GATED,
        lambda x, z: except_at(_gated(x, z), (..., slice(32, None))),
        dtypes=(torch.float16,),
    ),
    Fault(
        "float64 goes through float16",
        GATED,
        lambda x, z: _rounded(_gated(x, z), torch.float16),
        dtypes=(torch.float64,),
    ),
    Fault("border wraps round", CONV, lambda x, w: _conv(x, w, "circular")),
    Fault("border not written", CONV, _border_unwritten),
    Fault("weight's strides ignored", CONV, lambda x, w: _conv(x, read(w))),
    Fault("batch stride ignored", CONV, lambda x, w: _conv(read(x, (135, *x.stride()[1:])), w)),
    Fault(
        "kernel not flipped in the gradient",
        CONV,
        backward=lambda g, x, w: _conv_backward(g, x, w.flip(2)),
    ),
    Fault(
        "weight gradient of the last item only",
        CONV,
        backward=lambda g, x, w: (_conv_backward(g, x, w)[0], _conv_backward(g[-1:], x[-1:], w)[1]),
    ),
    Fault(
        "one tap of the weight gradient missing",
        CONV,
        backward=lambda *a: (_conv_backward(*a)[0], except_at(_conv_backward(*a)[1], (2, 3, 1))),
    ),
    Fault("samples half a cell off", RESIZE, lambda x: x @ _taps(x, 0.5)),
    Fault(
        "gradient a hundredth of a cell off", RESIZE, backward=lambda g, x: (g @ _taps(x, 0.01).T,)
    ),
    Fault("gradient goes to the nearest", RESIZE, backward=lambda g, x: (g @ _taps(x).round().T,)),
    Fault("weights held in bfloat16", RESIZE, lambda x: x @ _rounded(_taps(x), torch.bfloat16)),
    Fault("maximum starts at zero", POOL, lambda x: _windows(x).amax(2).clamp(min=0)),
    Fault("window one short", POOL, lambda x: _windows(x)[..., :3].amax(2)),
    Fault("losers' gradient not written", POOL, backward=_unwritten_losers),
    Fault(
        "winner found in raw memory",
        POOL,
        backward=lambda g, x: _pool_backward(g, x, _windows(read(x)).argmax(2)),
    ),
    Fault(
        "pool's gradient zero in bfloat16",
        POOL,
        backward=lambda g, x: (torch.zeros_like(x),),
        dtypes=(torch.bfloat16,),
    ),
    Fault(
        "no carry between blocks",
        SCAN,
        lambda x: torch.cat([_scan(part) for part in x.split(128, 1)], 1),
    ),
    Fault("carry read too early", SCAN, _stale_carry),
    Fault("scan's gradient not reversed", SCAN, backward=lambda g, x: (_scan(g),)),
    Fault("scan's gradient exclusive", SCAN, backward=lambda g, x: (_scan(g.flip(1)).flip(1) - g,)),
    Fault("scan stored in float16", SCAN, lambda x: _rounded(_scan(x), torch.float16)),
    Fault(
        "loss drops its last block",
        SQUARED_ERROR,
        lambda x, y: ((wide(x) - y).flatten()[:9984].square().sum() / x.numel()).to(x.dtype),
    ),
    Fault(
        "loss reads its target as contiguous",
        SQUARED_ERROR,
        lambda x, y: SQUARED_ERROR.forward(x, read(y)),
    ),
    Fault(
        "target's gradient has the wrong sign",
        SQUARED_ERROR,
        backward=lambda *a: (_squared_error_backward(*a)[0], _squared_error_backward(*a)[0]),
    ),
    Fault(
        "loss gradient lacks its 2",
        SQUARED_ERROR,
        backward=lambda g, x, y: _squared_error_backward(g / 2, x, y),
    ),
    Fault(
        "loss gradient misses a row",
        SQUARED_ERROR,
        backward=lambda *a: tuple(except_at(g, 64) for g in _squared_error_backward(*a)),
    ),
    Fault("running deviation biased", NORMALISE, _biased_statistics),
    Fault("running deviation from raw memory", NORMALISE, _statistics_of_raw_memory),
    Fault("running deviation never updated", NORMALISE, lambda x, r: _normalise(x, r.clone())),
    Fault("input centred in place", NORMALISE, _centred_in_place),
]
