"""Reduces a list of input rows into each output row, in a fixed order.

ONNX Runtime's scatters cannot: ScatterND races on a repeated row, and ScatterElements goes number
by number. So the lists of each length are gathered into one block, which is reduced as a whole.
"""

from collections.abc import Callable

from gridkit.sparse._onnx.graph import (
    FLOAT,
    Array,
    arange,
    argsort,
    concat,
    constant,
    full,
    joined,
    op,
    where,
)

# From a block `[length, lists * C]`, one line.
Reduction = Callable[[Array], Array]


def total(block: Array) -> Array:
    """As a product, which is faster than ReduceSum."""
    return full([1, block.size()], 1, block.dtype) @ block


def largest(block: Array) -> Array:
    """ReduceMax may pass over a NaN."""
    has_nan = op("ReduceMax", (~block.equals(block)).to(FLOAT), [0])
    return where(has_nan < 1, op("ReduceMax", block, [0]), float("nan"))


class Lists:
    """Each of the `entries` has the place `ranks` in the list of the output row `targets`."""

    def __init__(self, entries: Array, targets: Array, ranks: Array, lengths: Array) -> None:
        self.lengths = lengths
        used = (lengths > 0).nonzero()
        rows = used[argsort(lengths[used])]
        ordered = lengths[rows]
        starts = ordered.cumsum(exclusive=True)
        zeros = full([lengths.size()], 0)
        self._entries = entries.put(zeros.put(rows, starts)[targets] + ranks, entries)
        # Among the results of all blocks, which follow a row of zeros for the empty lists.
        self._places = zeros.put(rows, arange(rows.size()) + 1)
        # A block begins wherever the length grows.
        firsts = (ordered > concat([constant([0]), ordered]).between(0, -1)).nonzero()
        self._block_lengths = ordered[firsts]
        self._bounds = concat([starts[firsts], entries.size()])

    @staticmethod
    def by_target(targets: Array, count: Array) -> "Lists":
        """In the order of the entries. Those whose target is out of range are left out."""
        kept = ((targets >= 0) & (targets < count)).nonzero()
        order = kept[argsort(targets[kept])]
        targets = targets[order]
        lengths = full([count], 0).put(targets, full([order.size()], 1), "add")
        ranks = arange(order.size()) - lengths.cumsum(exclusive=True)[targets]
        return Lists(order, targets, ranks, lengths)

    def reduce(self, values: Array, reduction: Reduction, sources: Array | None = None) -> Array:
        """Entry e reads row `sources[e]`, or else row e. An empty list gives zeros."""
        rows = self._entries if sources is None else sources[self._entries]
        channels = values.size(1)

        def block(number: Array) -> Array:
            length = self._block_lengths[number]
            own = rows.between(self._bounds[number], self._bounds[number + 1])
            count = own.size() / length
            gathered = values.take(own.reshape(count, length).transpose())
            return reduction(gathered.reshape(length, count * channels)).reshape(count, channels)

        zeros = full([1, channels], 0, values.dtype)
        return joined(self._block_lengths.size(), block, zeros).take(self._places)
