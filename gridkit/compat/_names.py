"""The other libraries' names and arguments, and what to say of those that are not supported."""

from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

_GENERAL = {
    "grnet": "Use the module classes, such as Gridding, or the functions of gridkit",
    "spconv": "Use the layers of spconv.pytorch, or gridkit.sparse",
    "MinkowskiEngine": "Use the Minkowski layers, or gridkit.sparse",
}
# By a part of the name. The first that fits counts.
_ALTERNATIVES = {
    "GriddingReverseFunction": "GriddingReverse(scale)",
    "GriddingDistanceFunction": "GriddingDistance(scale)",
    "GriddingFunction": "Gridding(scale)",
    "CubicFeatureSamplingFunction": "CubicFeatureSampling()",
    "Point2Voxel": "spconv.pytorch.utils.PointToVoxel",
    "sparse_add": "the + of gridkit.sparse.SparseTensor, which joins different sites",
    "Misaligned": "the + of gridkit.sparse.SparseTensor, which joins different sites",
    "quantization": "float16 or bfloat16, through torch.autocast",
    "Interpolation": "SparseTensor.features_at_coordinates",
    "Unpooling": "MinkowskiPoolingTranspose",
    "StableInstanceNorm": "MinkowskiInstanceNorm",
    "MinkowskiStack": "MinkowskiEngine.cat, or +",
    "MinkowskiUnion": "the + of SparseTensor",
    "to_sparse": "gridkit.sparse.SparseTensor.from_dense",
    "ToSparse": "TensorField.sparse, or gridkit.sparse.SparseTensor.from_dense",
    "ToDense": "SparseTensor.dense",
    "select_by_index": "a new SparseConvTensor of those features and indices",
    "features_at_coords": "features_at_coordinates",
    "create_coords_key": "insert_and_map",
    "get_coords": "get_coordinates",
    "get_row_indices_per_batch": "SparseTensor.decomposition_permutations",
    "origin_map": "SparseTensor.decomposition_permutations",
    "Function": "the layer of the same name",
}


def by_name(*members: Any) -> dict[str, object]:
    return {member.__name__: member for member in members}


def advice(library: str, name: str) -> str:
    instead = _GENERAL[library]
    for part, alternative in _ALTERNATIVES.items():
        if part in name:
            instead = f"Use {alternative}"
            break
    refusal = f"{name} is not supported by gridkit.compat."
    return f"{refusal}\n{instead}. docs/migration.md lists what is."


class Explains:
    """A base whose missing attributes say that they are not supported."""

    _LIBRARY: ClassVar[str]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(advice(self._LIBRARY, f"{type(self).__name__}.{name}"))


def refuse(where: str, what: str, instead: str) -> NoReturn:
    raise NotImplementedError(f"{where}: {what} is not supported by gridkit.compat.\n{instead}")


def renamed(where: str, given: dict[str, Any], **spellings: Any) -> list[Any]:
    """For each older keyword, its value if it was given, else the current argument's."""
    values = [given.pop(older, current) for older, current in spellings.items()]
    if given:
        raise TypeError(
            f"{where}: the argument {next(iter(given))} is not supported by gridkit.compat.\n"
            "Leave it out. docs/migration.md lists what is."
        )
    return values
