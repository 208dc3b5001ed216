"""What FastPointTransformer does by hand: a generator's kernel, its pairs, and sums along them."""

import pytest
import torch

from tests.sparse.networks import random_tensor


def levels(me, device="cpu"):
    """Tensors of stride 2 and 4."""
    x = random_tensor(150, 2, device)
    scale = torch.tensor([1, 2, 2, 2], dtype=torch.int32, device=device)
    fine = me.SparseTensor(x.features.detach(), x.coords * scale, tensor_stride=2)
    return fine, me.MinkowskiSumPooling(2, 2, dimension=3)(fine)


def generator(me, region, **options):
    cube, cross = me.RegionType.HYPER_CUBE, me.RegionType.HYPER_CROSS
    axis_types = [cube, cross, cube] if region == "HYBRID" else None
    options |= {"region_type": me.RegionType[region], "axis_types": axis_types}
    return me.KernelGenerator(3, dimension=3, **options)


@pytest.mark.parametrize("region", ["HYPER_CUBE", "HYPER_CROSS", "HYBRID"])
@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, False), (2, True)])
def test_a_kernels_pairs_are_those_of_its_layer(me, real_device, region, stride, transposed):
    fine, coarse = levels(me, real_device)
    made = generator(me, region, stride=stride, dilation=[1, 2, 1])
    layer = me.MinkowskiConvolutionTranspose if transposed else me.MinkowskiConvolution
    conv = layer(2, 3, kernel_generator=made, dimension=3).to(real_device)
    x = coarse if transposed else fine
    y = conv(x)

    kind, offsets, volume = made.get_kernel(x.tensor_stride, transposed)
    window = made.kernel_stride, made.kernel_size, made.kernel_dilation, kind, offsets
    pairs = x.coordinate_manager.kernel_map(x.coordinate_key, y.coordinate_key, *window, transposed)
    out = torch.zeros_like(y.F)
    for offset, (sources, targets) in pairs.items():
        out = out.index_add(0, targets.long(), x.F[sources.long()] @ conv.kernel[offset])
    assert volume == len(conv.kernel) and len(pairs) > 1
    assert kind.name == ("CUSTOM" if region == "HYBRID" else region)
    torch.testing.assert_close(out, y.F)


def test_offsets_for_another_level_are_refused(me):
    fine, _ = levels(me)
    made, key = generator(me, "HYBRID", stride=2), fine.coordinate_key
    kind, offsets, _ = made.get_kernel([1, 1, 1], False)
    for wrong in (offsets, offsets[:0]):
        with pytest.raises(ValueError, match=r"multiples of \[2, 2, 2\]"):
            fine.coordinate_manager.kernel_map(key, key, region_type=kind, region_offset=wrong)
    with pytest.raises(ValueError, match=r"multiple of \[2, 2, 2\], found \[1, 1, 1\]"):
        made.get_kernel([1, 1, 1], True)
    with pytest.raises(ValueError, match="tensor_stride"):
        made.get_kernel([1, 1], False)


def test_a_generators_other_attributes(me):
    made = generator(me, "HYPER_CROSS")
    assert made.requires_strided_coordinates and made.region_offsets.numel() == 0
    made.kernel_stride = [1, 2, 1]
    assert not made.requires_strided_coordinates and "kernel_stride=[1, 2, 1]" in repr(made)


def test_the_values_of_a_product_may_be_a_column(me, real_device):
    rows, cols = torch.tensor([[0, 0, 1], [2, 0, 1]], device=real_device)
    values, mat = torch.rand(3, 1).to(real_device), torch.rand(3, 4).to(real_device)
    dense = mat.new_zeros(2, 3).index_put((rows, cols), values[:, 0])
    for product in (me.spmm, me.MinkowskiSPMMFunction().apply):
        torch.testing.assert_close(product(rows, cols, values, (2, 3), mat), dense @ mat)
        with pytest.raises(ValueError, match=r"vals of shape \[3\], found \[3, 2\]"):
            product(rows, cols, values.expand(3, 2), (2, 3), mat)
