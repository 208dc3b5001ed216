"""Loops do not collect tensors."""

import gc
import weakref

import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import three_sites

BLOCKS = {
    "down_and_generate": lambda: [
        sparse.Conv3d(1, 1, 2, 2),
        sparse.ConvTranspose3d(1, 1, 2, 2, generative=True),
    ],
    "two_down": lambda: [
        sparse.MaxPool(2),
        sparse.MaxPool(2),
        sparse.ConvTranspose3d(1, 1, 4, 4, generative=True),
    ],
    "generate": lambda: [sparse.ConvTranspose3d(1, 1, (3, 1, 1), generative=True)],
    "expand": lambda: [sparse.Conv3d(1, 1, (3, 1, 1), expand=True)],
}


@pytest.mark.parametrize(("keeps_the_first", "most"), [(False, 1), (True, 4)])
@pytest.mark.parametrize("layers", BLOCKS.values(), ids=BLOCKS)
@torch.no_grad()
def test_a_block_that_is_fed_its_own_output_frees_the_old_ones(layers, keeps_the_first, most):
    block, x = sparse.Sequential(*layers()), three_sites()
    kept, outputs = [x] * keeps_the_first, []
    for _ in range(20):
        x = block(x)
        outputs.append(weakref.ref(x.coords))
    # A level's map refers to the coordinates that it was made from.
    assert sum(output() is not None for output in outputs) <= most + 1
    assert len(kept) == keeps_the_first


def test_a_decoder_still_reuses_its_levels():
    up = [sparse.ConvTranspose3d(1, 1, (2, 1, 1), (2, 1, 1), generative=True) for _ in range(6)]
    decoder, x = sparse.Sequential(*up), three_sites(stride=(64, 1, 1))
    assert decoder(x).coords is decoder(x).coords


def test_a_voxel_size_for_each_step_keeps_nothing(real_device):
    def tensors():
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    def step(size):
        x, _ = sparse.voxelize(points, size)
        sparse.devoxelize(x, points, size, mode="trilinear")

    points = torch.rand(20, 3).to(real_device)
    step(0.1)
    before = tensors()
    for number in range(50):
        step(0.05 + number / 1000)
    assert tensors() <= before
