"""MinkowskiEngine's autograd functions, which take features, keys and a manager apart.

Their gradients are those of the engine's operators. An output's key may be one of the manager's,
which chooses the sites, or None, or a blank one, which is then set.
"""

from torch import Tensor

from gridkit.compat._minkowski import clouds, options
from gridkit.compat._minkowski.joining import MinkowskiUnion
from gridkit.compat._minkowski.keys import CoordinateMapKey
from gridkit.compat._minkowski.layers import MinkowskiModuleBase, route
from gridkit.compat._minkowski.manager import CoordinateManager
from gridkit.compat._minkowski.options import BroadcastMode, PoolingMode
from gridkit.compat._minkowski.regions import KernelGenerator
from gridkit.compat._minkowski.rows import Rows, check_rows
from gridkit.compat._minkowski.tensor import SparseTensor, TensorField
from gridkit.native import arguments
from gridkit.sparse import engine

Key = CoordinateMapKey
Manager = CoordinateManager | None  # Optional only in the signatures, as in MinkowskiEngine.


def _sparse(features: Tensor, key: Key, manager: Manager) -> SparseTensor:
    return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)


def _sparse_or_field(features: Tensor, key: Key, manager: Manager) -> Rows:
    if manager is not None and key in manager._fields:
        return TensorField(features, coordinate_field_map_key=key, coordinate_manager=manager)
    return _sparse(features, key, manager)


def _report_key(where: str, out_key: Key | None, key: Key, x: Rows) -> None:
    """Sets a blank `out_key` to `key`. Any other must already name the same sites."""
    if out_key is None or out_key == key:
        return
    if not out_key.is_key_set():
        out_key.set_key(key.get_key())
        return
    given, found = (x._manager.get_coordinates(each).to(x.device) for each in (out_key, key))
    if not given.equal(found):
        raise ValueError(
            f"{where}: expected the key of the output's sites, found {out_key.get_key()}, which "
            f"has others.\nPass a blank one, CoordinateMapKey({x.D + 1})."
        )


def _link(
    where: str,
    x: SparseTensor,
    generator: KernelGenerator,
    out_key: Key | None,
    *,
    pools: bool,
    transposed: bool,
) -> engine.Link:
    if generator.dimension != x.D:
        raise ValueError(
            f"{where}: expected a generator of dimension {x.D}, found {generator.dimension}."
        )
    window = generator._window(generator.stride, generator.dilation, pools)
    target = out_key if out_key is not None and out_key.is_key_set() else None
    key, link = route(where, x, window, target, transposed, generator.expand_coordinates)
    _report_key(where, out_key, key, x)
    return link


class MinkowskiConvolutionFunction:
    _TRANSPOSED = False

    @classmethod
    def apply(
        cls,
        input_features: Tensor,
        kernel_weights: Tensor,
        kernel_generator: KernelGenerator,
        convolution_mode: object,
        in_key: Key,
        out_key: Key | None = None,
        manager: Manager = None,
    ) -> Tensor:
        where, x = cls.__name__, _sparse(input_features, in_key, manager)
        arguments.tensor(where, "the kernel", kernel_weights)
        volume = kernel_generator.kernel_volume
        arguments.floats(where, "a kernel", kernel_weights, volume, "Cin", "Cout")
        _, inputs, outputs = kernel_weights.shape
        operands = engine.operands(where, x.F, kernel_weights, None, (volume, inputs, outputs))
        link = _link(where, x, kernel_generator, out_key, pools=False, transposed=cls._TRANSPOSED)
        return (engine.convolve_back if cls._TRANSPOSED else engine.convolve)(link, *operands)


class MinkowskiConvolutionTransposeFunction(MinkowskiConvolutionFunction):
    _TRANSPOSED = True


class MinkowskiLocalPoolingFunction:
    _TRANSPOSED = False

    @classmethod
    def apply(
        cls,
        input_features: Tensor,
        pooling_mode: PoolingMode,
        kernel_generator: KernelGenerator,
        in_key: Key,
        out_key: Key | None = None,
        manager: Manager = None,
    ) -> Tensor:
        where, x = cls.__name__, _sparse(input_features, in_key, manager)
        arguments.floats(where, "features", x.F, "N", "C")
        how = options.reduction_of(where, pooling_mode, "LOCAL")
        link = _link(where, x, kernel_generator, out_key, pools=True, transposed=cls._TRANSPOSED)
        return engine.pool_back(link, x.F) if cls._TRANSPOSED else engine.pool(link, x.F, how)


class MinkowskiLocalPoolingTransposeFunction(MinkowskiLocalPoolingFunction):
    """Sums whatever the mode, as in MinkowskiEngine."""

    _TRANSPOSED = True


class MinkowskiGlobalPoolingFunction:
    @classmethod
    def apply(
        cls,
        input_features: Tensor,
        pooling_mode: PoolingMode,
        in_key: Key,
        out_key: Key | None = None,
        manager: Manager = None,
    ) -> Tensor:
        x = _sparse_or_field(input_features, in_key, manager)
        how = options.reduction_of(cls.__name__, pooling_mode, "GLOBAL")
        _report_key(cls.__name__, out_key, x._manager.origin(), x)
        return engine.reduce_rows(x.F, *x._clouds(), how)


class MinkowskiBroadcastFunction:
    @staticmethod
    def apply(
        input_features: Tensor,
        input_features_global: Tensor,
        operation_type: BroadcastMode,
        in_key: Key,
        glob_key: Key,
        manager: Manager,
    ) -> Tensor:
        adds = BroadcastMode(operation_type) is BroadcastMode.ELEMENTWISE_ADDITON
        kind = (
            clouds.MinkowskiBroadcastAddition if adds else clouds.MinkowskiBroadcastMultiplication
        )
        x = _sparse_or_field(input_features, in_key, manager)
        out: Tensor = kind().forward(x, _sparse(input_features_global, glob_key, manager)).F
        return out


class MinkowskiInstanceNormFunction:
    @classmethod
    def apply(
        cls,
        in_feat: Tensor,
        in_key: Key,
        glob_key: Key | None = None,
        manager: Manager = None,
        gpooling_mode: PoolingMode = PoolingMode.GLOBAL_AVG_POOLING_KERNEL,
    ) -> Tensor:
        where, x = cls.__name__, _sparse_or_field(in_feat, in_key, manager)
        if options.reduction_of(where, gpooling_mode, "GLOBAL") != "mean":
            raise ValueError(
                f"{where}: expected a mode that averages, found {gpooling_mode}.\nLeave it out."
            )
        arguments.floats(where, "features", x.F, "N", "C")
        _report_key(where, glob_key, x._manager.origin(), x)
        return clouds.standardized(x, clouds.MinkowskiInstanceNorm._EPS)


class MinkowskiPruningFunction:
    @classmethod
    def apply(
        cls,
        in_feat: Tensor,
        mask: Tensor,
        in_key: Key,
        out_key: Key | None = None,
        manager: Manager = None,
    ) -> Tensor:
        out = clouds.MinkowskiPruning().forward(_sparse(in_feat, in_key, manager), mask)
        _report_key(cls.__name__, out_key, out._key, out)
        return out._F


class MinkowskiUnionFunction:
    @classmethod
    def apply(cls, in_keys: list[Key], out_key: Key, manager: Manager, *in_feats: Tensor) -> Tensor:
        if len(in_keys) != len(in_feats):
            raise ValueError(
                f"{cls.__name__}: expected features for each of {len(in_keys)} keys, found "
                f"{len(in_feats)}."
            )
        pairs = zip(in_feats, in_keys, strict=True)
        out = MinkowskiUnion().forward(*(_sparse(values, key, manager) for values, key in pairs))
        _report_key(cls.__name__, out_key, out._key, out)
        return out._F


class MinkowskiInterpolationFunction:
    @staticmethod
    def apply(
        input_features: Tensor, tfield: Tensor, in_key: Key, manager: Manager = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The features at the points, then the sites' rows, the points' rows and the weights."""
        x = _sparse(input_features, in_key, manager)
        features = x.features_at_coordinates(tfield)
        return features, *x._manager.interpolation_map_weight(in_key, tfield.to(x.device))


class MinkowskiInterpolation(MinkowskiModuleBase):
    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Tensor | tuple[object, ...]:
        check_rows("MinkowskiInterpolation", input, SparseTensor)
        if not (self.return_kernel_map or self.return_weights):
            return input.features_at_coordinates(tfield)
        features, site_rows, point_rows, weights = MinkowskiInterpolationFunction.apply(
            input.F, tfield, input._key, input._manager
        )
        results: list[object] = [features]
        if self.return_kernel_map:
            results.append((site_rows, point_rows))
        if self.return_weights:
            results.append(weights)
        return tuple(results)
