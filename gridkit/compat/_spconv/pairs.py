"""A layer's map in spconv's own form, for programs that read it."""

import torch
from torch import Tensor

from gridkit.sparse import engine
from gridkit.sparse.engine import Sites, Window


def pair_lists(
    window: Window, inputs: Sites, outputs: Sites, transposed: bool
) -> tuple[Tensor, Tensor]:
    """The int32 pairs `[2, K, inputs]`, by input row and filled up with -1, and their counts."""
    targets = _output_rows(window, inputs, outputs, transposed)
    unpaired, sources = (targets < 0).to(torch.uint8).sort(dim=1, stable=True)
    pairs = torch.stack([sources.masked_fill(unpaired.bool(), -1), targets.gather(1, sources)])
    return pairs.int(), (targets >= 0).sum(1).int()


def _output_rows(window: Window, inputs: Sites, outputs: Sites, transposed: bool) -> Tensor:
    """`[K, inputs]`: the row that each input is added to through each offset, or -1."""
    offsets, stride = list(window.offsets), list(window.stride)
    if transposed:
        return engine.neighbor_table(outputs.coords, inputs.coords, offsets, stride).long()
    sources = engine.neighbor_table(inputs.coords, outputs.coords, offsets, stride).long()
    rows = torch.arange(sources.shape[1], device=sources.device).expand_as(sources)
    # An extra first column takes the outputs whose source is -1.
    targets = sources.new_full([window.volume, 1 + len(inputs.coords)], -1)
    return targets.scatter_(1, sources + 1, rows)[:, 1:]
