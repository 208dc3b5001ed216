import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gridkit
from gridkit.base.findings import FindingError
from gridkit.build import loader
from gridkit.build.record import Record
from gridkit.native import binaries
from tests.emulator import building
from tests.support.helpers import python
from tests.support.installation import stage
from tests.support.machines import driver


def first_use(monkeypatch, package, gpu):
    monkeypatch.setattr(loader, "_installation", lambda: (package, Record.load(package)))
    return binaries.cuda(driver(gpu).gpus[0])


def test_first_use_checks_that_the_binary_covers_the_gpu(tmp_path, monkeypatch):
    package = stage(tmp_path, building.build("plain")[0], cubins=[80])
    assert first_use(monkeypatch, package, 86).KERNELS
    with pytest.raises(FindingError, match=r"(?s)needs code for 9\.0.* for 8\.0.*gridkit rebuild"):
        first_use(monkeypatch, package, 90)


def test_a_cpu_only_build_tells_a_cuda_tensor_how_to_rebuild(tmp_path, monkeypatch):
    with pytest.raises(gridkit.GridkitError, match=r"(?s)CPU only.*gridkit rebuild --gpu 8.6"):
        first_use(monkeypatch, stage(tmp_path), 86)


@pytest.mark.parametrize("code", [98, 209, 222])
def test_a_failed_launch_raises_and_leaves_nothing_behind(emulator, monkeypatch, code):
    points = torch.rand(1, 5, 3) - 0.5
    monkeypatch.setenv("GRIDKIT_EMULATOR_FAULT", str(code))
    with pytest.raises(gridkit.CudaError, match=f"gridding_forward .* CUDA error {code}") as error:
        gridkit.gridding(points, 8)
    assert pickle.loads(pickle.dumps(error.value)).code == code
    monkeypatch.delenv("GRIDKIT_EMULATOR_FAULT")
    assert gridkit.gridding(points, 8).sum().item() == pytest.approx(5)


def test_all_binaries_have_the_same_kernels_and_know_their_names(emulator):
    for name in loader.instruction_sets():
        assert (
            name,
            emulator.KERNELS,
        ) == (loader.load(name).BACKEND, loader.load(name).KERNELS)


def test_gridkit_cpu_chooses_the_binary_or_is_refused():
    code = "from gridkit.native import binaries; print(binaries.cpu().BACKEND)"
    assert python("-c", code, env=os.environ | {"GRIDKIT_CPU": "portable"}).stdout == "portable\n"
    assert "found 'mmx'" in python("-c", code, env=os.environ | {"GRIDKIT_CPU": "mmx"}).stderr


def test_python_threads_may_call_at_once():
    clouds = list(torch.rand(8, 2, 5000, 3))
    with ThreadPoolExecutor(4) as pool:
        grids = list(pool.map(lambda points: gridkit.gridding(points, 32), clouds))
    assert all(map(torch.equal, grids, (gridkit.gridding(points, 32) for points in clouds)))
