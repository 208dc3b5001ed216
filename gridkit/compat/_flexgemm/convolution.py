"""FlexGEMM's two convolutions. A weight is `[Cout, Kw, Kh, Kd, Cin]`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.compat._flexgemm import curves, options
from gridkit.compat._flexgemm.caches import (
    Kernel,
    NeighborCache,
    Pairing,
    Rows,
    pairing_of,
    unless_stale,
)
from gridkit.compat._flexgemm.inputs import (
    OnlyApply,
    check_coords,
    check_rows,
    checked_shape,
    checked_sites,
)
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Rule, Sites, Window

Triple = Sequence[int]


def _triple(where: str, name: str, value: Triple, low: int = 1) -> Integers:
    return tuple(engine.sizes(where, name, value, 3, low))


def _kernel_size(where: str, weight: Tensor) -> Integers:
    arguments.tensor(where, "the weight", weight)
    arguments.floats(where, "a weight", weight, "Cout", "Kw", "Kh", "Kd", "Cin")
    return _triple(where, "the weight's kernel size", weight.shape[1:4])


def _convolved(
    where: str, pairing: Pairing, feats: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    weight = weight.flatten(1, 3).permute(1, 2, 0)
    if isinstance(bias, Tensor):  # FlexGEMM's kernels take a float32 bias beside 16-bit weights.
        bias = bias.to(weight.dtype)
    volume, inputs, outputs = weight.shape
    operands = engine.operands(where, feats, weight, bias, (volume, inputs, outputs))
    link = pairing.window.link(pairing.inputs.sites, pairing.outputs.sites)
    return engine.convolve(link, *operands)


def sparse_submanifold_conv3d(
    feats: Tensor,
    coords: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: NeighborCache | None = None,
    dilation: Triple = (1, 1, 1),
) -> tuple[Tensor, NeighborCache]:
    where = "sparse_submanifold_conv3d"
    check_rows(where, feats, coords)
    size, dilation = _kernel_size(where, weight), _triple(where, "dilation", dilation)
    if any(side % 2 == 0 for side in size):
        raise ValueError(
            f"{where}: expected an odd kernel size, found {size}, for which FlexGEMM's map is left "
            "to chance.\nUse sparse_conv3d with out_coords=coords."
        )
    padding = tuple(side // 2 * gap for side, gap in zip(size, dilation, strict=True))
    kernel = Kernel(size, (1, 1, 1), padding, dilation)

    pairing = cached = pairing_of(where, neighbor_cache)
    if pairing is None or not _fits(pairing, kernel, coords, coords):
        sites = checked_sites(where, "coords", coords, checked_shape(where, shape)[1])
        rows = Rows(sites, coords)
        pairing = Pairing(kernel, kernel.window(where), rows, rows)
        feats = feats if cached is None else unless_stale(where, feats, cached, pairing)
    return _convolved(where, pairing, feats, weight, bias), _cache(neighbor_cache, pairing)


def _fits(pairing: Pairing, kernel: Kernel, coords: Tensor, out_coords: Tensor | None) -> bool:
    if pairing.kernel != kernel or not pairing.inputs.are(coords):
        return False
    return out_coords is None or pairing.outputs.are(out_coords)


def _cache(given: NeighborCache | None, pairing: Pairing) -> NeighborCache:
    return given if given is not None and given._pairing is pairing else NeighborCache(pairing)


def _output_sides(sides: Integers, kernel: Kernel) -> Integers:
    found = []
    for side, size, step, pad, gap in zip(sides, *kernel, strict=True):
        room = side + 2 * pad - gap * (size - 1) - 1
        if not arguments.holds(room > -step):
            raise ValueError(
                f"sparse_conv3d: expected a grid that has room for {kernel}, found {list(sides)}."
                "\nGive a larger shape, or more padding."
            )
        # FlexGEMM divides towards zero, so a window may overhang a small grid by less than a step.
        found.append(torch.sym_max(room, 0) // step + 1)
    return tuple(found)


def _reached(sites: Sites, window: Window, sides: Integers, curve: str | None) -> Sites:
    """The cells within `sides` whose windows hold a site, in FlexGEMM's order."""
    reached = sites.reach(int(Rule.WINDOW), window.offsets, window.stride, sites.stride, sides)
    if curve is None:
        return reached.in_row_order()
    # Hilbert's curve depends on the grid's size, for which FlexGEMM takes the input's.
    bits = (max(*sides, *(sites.shape or ())) - 1).bit_length()
    coords = reached.coords[curves.places(reached.coords, bits, curve).argsort()]
    return reached.with_coords(coords[coords[:, 0].argsort(stable=True)])


def sparse_conv3d(
    feats: Tensor,
    coords: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: NeighborCache | None = None,
    out_coords: Tensor | None = None,
    stride: Triple = (1, 1, 1),
    padding: Triple = (0, 0, 0),
    dilation: Triple = (1, 1, 1),
) -> tuple[Tensor, Tensor, NeighborCache]:
    where = "sparse_conv3d"
    check_rows(where, feats, coords)
    if out_coords is not None:
        check_coords(where, "out_coords", out_coords)
        arguments.same_device(where, coords=coords, out_coords=out_coords)
    kernel = Kernel(
        _kernel_size(where, weight),
        _triple(where, "stride", stride),
        _triple(where, "padding", padding, low=0),
        _triple(where, "dilation", dilation),
    )
    sides, curve = checked_shape(where, shape)[1], options.curve_of_new_rows()
    origin = (sides, curve) if out_coords is None else None

    pairing = cached = pairing_of(where, neighbor_cache)
    if (
        pairing is None
        or not _fits(pairing, kernel, coords, out_coords)
        or origin not in (None, pairing.origin)
    ):
        sites, window = checked_sites(where, "coords", coords, sides), kernel.window(where)
        if out_coords is None:
            targets = _reached(sites, window, _output_sides(sides, kernel), curve)
        else:
            targets = checked_sites(where, "out_coords", out_coords, None)
        pairing = Pairing(kernel, window, Rows(sites, coords), Rows(targets, out_coords), origin)
        feats = feats if cached is None else unless_stale(where, feats, cached, pairing)
    out = _convolved(where, pairing, feats, weight, bias)
    out_coords = pairing.outputs.hand_out() if out_coords is None else out_coords
    return out, out_coords, _cache(neighbor_cache, pairing)


class SubMConv3dFunction(metaclass=OnlyApply):
    @staticmethod
    def apply(
        feats: Tensor,
        coords: Tensor,
        shape: Sequence[int],
        neighbor_cache: NeighborCache | None,
        weight: Tensor,
        bias: Tensor | None = None,
        dilation: Triple = (1, 1, 1),
    ) -> tuple[Tensor, NeighborCache]:
        return sparse_submanifold_conv3d(
            feats, coords, shape, weight, bias, neighbor_cache, dilation
        )


class SparseConv3dFunction(metaclass=OnlyApply):
    @staticmethod
    def apply(
        feats: Tensor,
        coords: Tensor,
        shape: Sequence[int],
        neighbor_cache: NeighborCache | None,
        weight: Tensor,
        bias: Tensor | None = None,
        *others: Any,
    ) -> tuple[Tensor, Tensor, NeighborCache]:
        return sparse_conv3d(feats, coords, shape, weight, bias, neighbor_cache, *others)
