"""Modules that take a sparse tensor, and a Sequential that mixes them with ordinary ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torch import nn

from gridkit.sparse import _checks
from gridkit.sparse._batch_norm import apply_to_rows, is_unhooked, may_replace_calls
from gridkit.sparse._hooks import RunsBackwardHooks
from gridkit.sparse._tail import Tail, fusable_at
from gridkit.sparse._tensor import SparseTensor, assemble, check_sparse

Entry = TypeVar("Entry")

# torch's layers that look at more than a row, and take features [N, C] for another layout.
_DROP_CHANNELS: dict[type, int] = {nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}  # Their axes.
_STAND_INS: dict[type, str] = {
    nn.GroupNorm: "sparse.GroupNorm",
    nn.InstanceNorm1d: "sparse.InstanceNorm",
    nn.LazyInstanceNorm1d: "sparse.InstanceNorm",
    nn.FeatureAlphaDropout: "nn.AlphaDropout",
    nn.Conv1d: "nn.Linear",
    nn.MaxPool1d: "sparse.MaxPool",
    nn.AvgPool1d: "sparse.AvgPool",
    nn.LPPool1d: "sparse.AvgPool",
    nn.TransformerEncoder: "it on each cloud of x.unbatch()",
    nn.TransformerEncoderLayer: "it on each cloud of x.unbatch()",
    nn.AdaptiveMaxPool1d: "sparse.GlobalMaxPool",
    nn.AdaptiveAvgPool1d: "sparse.GlobalAvgPool",
}


class Module(RunsBackwardHooks):
    """The base of a module that takes a SparseTensor.

    In a `Sequential`, a module gets the sparse tensor if it is one of these or contains one. Full
    backward hooks and pre-hooks run on it, with the gradients of the features. On a plain
    `nn.Module`, torch takes such hooks only for tensors.

    Examples:
        >>> class Twice(sparse.Module):
        ...     def forward(self, x):
        ...         return x.with_features(2 * x.features)
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> sparse.Sequential(Twice())(x).features[0]
        tensor([2.])
    """


def _takes_sparse(module: nn.Module) -> bool:
    return isinstance(module, Module) or any(_takes_sparse(child) for child in module.children())


def _listed(layer: nn.Module, table: Mapping[type, Entry]) -> Entry | None:
    """The entry of its class, or of a base."""
    for kind in type(layer).__mro__:
        if kind in table:
            return table[kind]
    return None


def _refuse_another_layout(layer: nn.Module, is_nested: bool = False) -> None:
    kind = type(layer)
    if kind is nn.Sequential:
        for child in layer.children():
            _refuse_another_layout(child, is_nested=True)
    cure = _listed(layer, _STAND_INS)
    if is_nested and isinstance(layer, tuple(_DROP_CHANNELS)):
        cure = "it directly in a sparse.Sequential"
    if cure:
        raise TypeError(
            f"Sequential: expected a layer for features [N, C], found {kind.__name__}, "
            f"which would not see the clouds in them.\nUse {cure}. To apply it to [N, C] as it "
            "is, as a checkpoint trained so needs, pass Sequential(..., plain_features=True)."
        )


def _drop_channels(layer: nn.Module, x: SparseTensor, axes: int) -> SparseTensor:
    """Each cloud loses its own channels, as each sample of a dense batch does."""
    check_sparse(type(layer).__name__, x)
    if not layer.training:
        return x
    size = x.batch_size, x.features.shape[1], *[1] * axes
    scales = layer(x.features.new_ones(size)).flatten(1)
    return x.with_features(x.features * scales.index_select(0, x._sites.coords[:, 0]))


class Sequential(Module, nn.Sequential):
    """As torch's, for sparse layers and ordinary ones.

    A layer with no sparse module in it gets the features `[N, C]`, with the rows of all clouds.
    torch's `Dropout1d` to `Dropout3d` drop channels of each cloud. Its layers that expect another
    layout, such as `GroupNorm`, `InstanceNorm1d`, `MaxPool1d` and `TransformerEncoderLayer`, raise
    TypeError.

    A `BatchNorm` or `BatchNorm1d` shares one pass over the features with the `nn.ReLU` after it. In
    eval mode and without gradients, the convolution before them applies both as it writes, with the
    same bits. A layer with a hook is called as usual.

    Args:
        *layers: As for `torch.nn.Sequential`.
        plain_features: Gives those dropouts and refused layers `[N, C]` as it is.

    Returns:
        When called, what the last layer gives. An ordinary layer's result stays on its sites.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> net = sparse.Sequential(sparse.Conv3d(1, 8, 3), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        >>> net(x).features.shape
        torch.Size([3, 2])
    """

    plain_features = True  # For a pickled model that lacks it, and was trained so.

    def __init__(self, *layers: Any, plain_features: bool = False) -> None:
        super().__init__(*layers)
        self.plain_features = plain_features

    def __getitem__(self, index: Any) -> Any:
        found: Any = super().__getitem__(index)
        if isinstance(index, slice):
            found.plain_features = self.plain_features
        return found

    def _apply_ordinary(self, layer: nn.Module, x: SparseTensor) -> SparseTensor:
        if not self.plain_features:
            if axes := _listed(layer, _DROP_CHANNELS):
                return _drop_channels(layer, x, axes)
            _refuse_another_layout(layer)
        return x.with_features(apply_to_rows(layer, x.features))

    def forward(self, input: Any, *, _ending: "_Ending | None" = None) -> Any:
        x, ending = input, _ending
        layers, at, fuses = list(self), 0, may_replace_calls()
        while at < len(layers):
            is_sparse, tail = isinstance(x, SparseTensor), None
            if fuses and is_sparse:
                convolution, tail, after = fusable_at(layers, at)
            if tail is None:
                is_ordinary = is_sparse and not _takes_sparse(layers[at])
                x = self._apply_ordinary(layers[at], x) if is_ordinary else layers[at](x)
                at += 1
                continue
            if ending is not None and after == len(layers) and ending.joins(x, convolution, tail):
                tail = tail._replace(relu=ending.relu, residual=ending.skip._features)
                ending = None
            if convolution is not None:
                x = convolution._with_tail(x, tail)
            else:
                x._sites.follow_changes()
                x = assemble(tail.applied(x._features), x._sites, x._earlier)
            at = after
        return x if ending is None else ending.applied(x)


class _Ending(NamedTuple):
    """What a Residual does after its layers."""

    skip: SparseTensor
    relu: bool

    def joins(self, x: SparseTensor, convolution: Any, tail: Tail) -> bool:
        """Whether the last pass, which starts from `x`, can do it too. `+` words any error."""
        skip = self.skip._features
        if tail.relu or self.skip._sites is not x._sites or skip.shape[1] != tail.norm.num_features:
            return False
        keeps_sites = convolution is None or convolution._keeps_sites()
        return keeps_sites and (skip.dtype == x.dtype or _checks.autocasting(skip))

    def applied(self, x: SparseTensor) -> SparseTensor:
        check_sparse("Residual", x)
        total = x + self.skip
        return total.with_features(total.features.relu()) if self.relu else total


class Residual(Module):
    """`relu(body(x) + shortcut(x))`, where `.body` is a `Sequential` of the layers.

    If the body ends with a batch normalisation, the sum and the ReLU take no pass of their own over
    the features.

    Args:
        *layers: The body.
        shortcut: Without one, `x` itself is added.
        relu: Whether a ReLU follows the sum.

    Returns:
        When called on a sparse tensor, the sum as a sparse tensor.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.rand(3, 8))
        >>> sparse.Residual(sparse.Conv3d(8, 8, 3), sparse.BatchNorm(8))(x).features.shape
        torch.Size([3, 8])
    """

    def __init__(
        self, *layers: nn.Module, shortcut: nn.Module | None = None, relu: bool = True
    ) -> None:
        super().__init__()
        self.body = Sequential(*layers)
        is_ordinary = shortcut is not None and not _takes_sparse(shortcut)
        self.shortcut = Sequential(shortcut) if is_ordinary else shortcut
        self.relu = relu

    def extra_repr(self) -> str:
        return f"relu={self.relu}"

    def forward(self, x: SparseTensor) -> SparseTensor:
        check_sparse("Residual", x)
        skip = x if self.shortcut is None else self.shortcut(x)
        check_sparse("Residual", skip)
        body, ending = self.body, _Ending(skip, self.relu)
        if may_replace_calls() and type(body) is Sequential and is_unhooked(body):
            out: SparseTensor = body.forward(x, _ending=ending)
            return out
        return ending.applied(body(x))
