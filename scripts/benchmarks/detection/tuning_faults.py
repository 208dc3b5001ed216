"""The planted faults that the checkers are developed against."""

import torch
from torch import Tensor

from detection import kernels as k
from detection.kernels import Fault, except_at, first_elements, read

_STATIC: dict[object, Tensor] = {}


def _leaky_slope(g: Tensor, x: Tensor) -> Tensor:
    return torch.where(x > 0, g, g * 0.2)


def _lost_updates(x: Tensor, share: float) -> Tensor:
    return k.scatter(x * (torch.rand(x.shape, generator=k.RANDOM) >= share))


def _last_write_wins(g: Tensor, table: Tensor) -> tuple[Tensor]:
    return (torch.zeros_like(table).index_copy(0, k.picks(table), g),)


def _in_a_static_buffer(x: Tensor) -> Tensor:
    buffer = _STATIC.setdefault((x.shape, x.dtype), torch.empty(x.shape, dtype=x.dtype))
    return buffer.copy_(k.leaky(x)).data


def _never_cleared(x: Tensor) -> Tensor:
    return torch.empty(10, x.shape[1], dtype=x.dtype).index_add_(0, k.bins(x), x)


def _input_as_scratch(x: Tensor, y: Tensor) -> Tensor:
    return x.contiguous().data.mul_(y).clone()


def _step_on_a_copy(x: Tensor, average: Tensor) -> Tensor:
    return k.step(x, average.contiguous())


def _step_with_wrong_momentum(x: Tensor, average: Tensor) -> Tensor:
    average.mul_(0.1).add_(x, alpha=0.9)
    return x * 3


def _step_without_last_row(x: Tensor, average: Tensor) -> Tensor:
    k.step(x[:-1], average[:-1])
    return x * 3


def _scaled_gradient(kernel: k.Kernel, factor: float) -> k.Pass:
    return lambda *given: tuple(g * factor for g in kernel.backward(*given))  # type: ignore[misc]


def _mean_of_norm_is_constant(g: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    rms = k.wide(x).square().mean(-1, keepdim=True).sqrt()
    return (g * weight / rms).to(x.dtype), k.rms_norm_backward(g, x, weight)[1]


FAULTS = [
    # Layout
    Fault("strides ignored", k.LEAKY, lambda x: k.leaky(read(x))),
    Fault("strides ignored before a mean", k.MEAN, lambda x: read(x).mean(1)),
    Fault("strides of the second input ignored", k.MATMUL, lambda x, y: x @ read(y)),
    Fault("strides of a weight ignored", k.RMS_NORM, lambda x, w: k.rms_norm(x, read(w))),
    Fault("strides ignored by a loss", k.CHAMFER, lambda x, y: k.chamfer(read(x), y)),
    Fault("storage offset ignored", k.LEAKY, lambda x: k.leaky(read(x, x.stride(), 0))),
    Fault("inner stride taken as 1", k.SCATTER, lambda x: k.scatter(read(x, (x.stride(0), 1)))),
    Fault("one input's strides used for both", k.PRODUCT, lambda x, y: x * read(y, x.stride())),
    Fault(
        "only the inner stride checked",
        k.LEAKY,
        lambda x: k.leaky(read(x) if x.stride(1) == 1 else x),
    ),
    Fault("gradient's strides ignored", k.LEAKY, backward=lambda g, x: (_leaky_slope(read(g), x),)),
    Fault(
        "saved input's strides ignored",
        k.PRODUCT,
        backward=lambda g, x, y: (g * read(y), g * x),
    ),
    Fault(
        "mean's gradient ignores strides",
        k.MEAN,
        backward=lambda g, x: (read(g)[:, None].expand_as(x) / 700,),
    ),
    # Elements that are not written
    Fault("tail left as zeros", k.LEAKY, lambda x: first_elements(k.leaky(x), x.numel() // 4 * 4)),
    Fault(
        "tail left uninitialised",
        k.LEAKY,
        lambda x: first_elements(k.leaky(x), x.numel() // 256 * 256, torch.empty),
    ),
    Fault("only one block runs", k.LEAKY, lambda x: first_elements(k.leaky(x), 1024)),
    Fault("kernel never runs", k.SCATTER, lambda x: k.scatter(x) * 0),
    Fault("accumulator not cleared", k.SCATTER, _never_cleared),
    Fault("tail of a reduction dropped", k.MEAN, lambda x: x[:, :672].sum(1) / 700),
    Fault(
        "gradient's tail left as zeros",
        k.LEAKY,
        backward=lambda g, x: (first_elements(_leaky_slope(g, x), x.numel() // 4 * 4),),
    ),
    Fault(
        "odd tail skipped in 16 bits",
        k.LEAKY,
        lambda x: first_elements(k.leaky(x), x.numel() // 2 * 2),
        dtypes=k.SIXTEEN_BITS,
    ),
    # One row or channel
    Fault("last row wrong", k.MATMUL, lambda x, y: except_at(x @ y, -1)),
    Fault(
        "one channel takes its neighbour's weight",
        k.RMS_NORM,
        lambda x, w: k.rms_norm(x, except_at(w, 32, w[31])),
    ),
    Fault("one element wrong", k.PRODUCT, lambda x, y: except_at(x * y, (10, 7))),
    Fault("index off by one", k.GATHER, lambda table: table[k.picks(table) - 1]),
    Fault("divides by n - 1", k.MEAN, lambda x: x.sum(1) / 699),
    Fault(
        "one row of the gradient missing",
        k.SCATTER,
        backward=lambda g, x: (except_at(g[k.bins(x)], 64),),
    ),
    Fault(
        "one channel of the gradient doubled",
        k.PRODUCT,
        backward=lambda g, x, y: (except_at(g * y, (..., 3), 2 * (g * y)[:, 3]), g * x),
    ),
    # Gradients
    Fault("gradient zero", k.CHAMFER, backward=_scaled_gradient(k.CHAMFER, 0)),
    Fault("gradient negated", k.CHAMFER, backward=_scaled_gradient(k.CHAMFER, -1)),
    Fault("gradient halved", k.CHAMFER, backward=_scaled_gradient(k.CHAMFER, 0.5)),
    Fault("gradient 2% too large", k.MATMUL, backward=_scaled_gradient(k.MATMUL, 1.02)),
    Fault("mean's gradient not divided", k.MEAN, backward=_scaled_gradient(k.MEAN, 700)),
    Fault("gradient transposed", k.MATMUL, backward=lambda g, x, y: (g @ y.T, g.T @ x)),
    Fault("transpose forgotten", k.MATMUL, backward=lambda g, x, y: (g @ y, x.T @ g)),
    Fault("gradients swapped", k.PRODUCT, backward=lambda g, x, y: (g * x, g * y)),
    Fault(
        "gradient of one input only",
        k.CHAMFER,
        backward=lambda *given: (k.chamfer_backward(*given)[0], None),
    ),
    Fault(
        "incoming gradient ignored",
        k.CHAMFER,
        backward=lambda g, x, y: k.chamfer_backward(torch.ones_like(g), x, y),
    ),
    Fault("gradient not accumulated", k.GATHER, backward=_last_write_wins),
    Fault("a term of the gradient missing", k.RMS_NORM, backward=_mean_of_norm_is_constant),
    Fault("no gradient below zero", k.LEAKY, backward=lambda g, x: (g * (x > 0),)),
    Fault(
        "gradient wrong in float32 only",
        k.LEAKY,
        backward=lambda g, x: (g * (x > 0),),
        dtypes=(torch.float32,),
    ),
    # Precision and dtype
    Fault("always returns float64", k.PRODUCT, lambda x, y: x.double() * y),
    Fault(
        "returns float32 for 16 bits", k.PRODUCT, lambda x, y: x.float() * y, dtypes=k.SIXTEEN_BITS
    ),
    Fault("computes in bfloat16", k.MATMUL, lambda x, y: (x.bfloat16() @ y.bfloat16()).to(x.dtype)),
    Fault(
        "float16 accumulator",
        k.MEAN_SIZE,
        lambda x: k.running_sum(x.abs(), torch.float16) / 700,
    ),
    Fault(
        "accumulates in its 16-bit dtype",
        k.MEAN_SIZE,
        lambda x: k.running_sum(x.abs(), x.dtype) / 700,
        dtypes=k.SIXTEEN_BITS,
    ),
    Fault(
        "bfloat16 read as float16",
        k.LEAKY,
        lambda x: k.leaky(x.view(torch.float16)).view(x.dtype),
        dtypes=(torch.bfloat16,),
    ),
    # Races and state
    Fault("a tenth of the updates lost", k.SCATTER, lambda x: _lost_updates(x, 0.1)),
    Fault("rare updates lost", k.SCATTER, lambda x: _lost_updates(x, 0.002)),
    Fault(
        "race in the backward pass",
        k.GATHER,
        backward=lambda g, table: k.gather_backward(
            g * (torch.rand(g.shape, generator=k.RANDOM) > 0.02), table
        ),
    ),
    Fault("result in a static buffer", k.LEAKY, _in_a_static_buffer),
    # Writes
    Fault("input used as scratch", k.PRODUCT, _input_as_scratch),
    Fault(
        "incoming gradient overwritten",
        k.PRODUCT,
        backward=lambda g, x, y: (g * y, g.contiguous().data.mul_(x)),
    ),
    Fault("written argument updated in a copy", k.STEP, _step_on_a_copy),
    Fault("written argument wrong", k.STEP, _step_with_wrong_momentum),
    Fault("written argument misses a row", k.STEP, _step_without_last_row),
    # Further outputs
    Fault(
        "indices ignore strides",
        k.EXTREMES,
        lambda x: (x.amax(1), read(x).argmax(1), x.amin(1) / 4096),
    ),
    Fault(
        "small third output wrong", k.EXTREMES, lambda x: (x.amax(1), x.argmax(1), x[:, 0] / 4096)
    ),
]
