"""What users stored with an earlier release opens whole, and computes what it did then.

Pickles name private modules, classes and attributes, so these tests guard every move and rename.
"""

import importlib
import io
import json
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from gridkit import grid, sparse
from gridkit._stored import HOMES
from tests.compat.conftest import library  # noqa: F401
from tests.stored.cases import FAMILIES, as_plain_values

FIRST, LATEST = (Path(__file__).parent / commit for commit in ("4f95d08", "faea94f"))


@pytest.fixture(params=[FIRST, LATEST], ids=lambda folder: folder.name)
def release(request):
    return request.param


def load_whole(release, family):
    return torch.load(release / f"{family}-whole.pt", weights_only=False)


def assert_same(found, expected, name):
    torch.testing.assert_close(found, expected, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_models_and_their_inputs_compute_the_same(release, family):
    cases = load_whole(release, family)
    outputs = torch.load(release / f"{family}-outputs.pt")
    assert cases.keys() == outputs.keys()
    for name, (layer, inputs) in cases.items():
        assert_same(as_plain_values(layer(*inputs)), outputs[name], name)


@pytest.mark.parametrize("family", FAMILIES)
def test_state_dicts_load_into_new_layers(release, family, library):  # noqa: F811
    library("spconv")
    new, stored = FAMILIES[family](), load_whole(release, family)
    outputs = torch.load(release / f"{family}-outputs.pt")
    for name, state_dict in torch.load(release / f"{family}-state-dicts.pt").items():
        layer, _ = new[name]
        old_layer, inputs = stored[name]
        layer.eval().load_state_dict(state_dict, strict=True)
        if name.startswith("SparseMaxPool"):  # A new one starts from 0, as spconv's does.
            outputs[name][0].clamp_(min=0)
        assert_same(as_plain_values(layer(*inputs)), outputs[name], name)
        assert repr(layer) == repr(old_layer)
        if any(parameter.requires_grad for parameter in layer.parameters()):
            trained = (as_plain_values(one.train()(*inputs)) for one in (old_layer, layer))
            assert_same(*trained, name)


def test_the_files_hold_every_layer_class(library):  # noqa: F811
    """A class that is newer than the release belongs in the next release's files."""
    stored = set()
    for family in FAMILIES:
        for layer, _ in load_whole(LATEST, family).values():
            stored.update(type(layer).__mro__)
    drop_ins = [
        "spconv.pytorch",
        "MinkowskiEngine",
        "MinkowskiEngine.modules.resnet_block",
        "extensions.gridding",
        "extensions.gridding_loss",
        "extensions.cubic_feature_sampling",
        "extensions.chamfer_dist",
    ]
    missing = set()
    for module in [grid, sparse, *map(library, drop_ins)]:
        for name, member in vars(module).items():
            if isinstance(member, type) and issubclass(member, nn.Module) and member not in stored:
                missing.add(name)
    missing -= {"GroupNorm", "Residual", "Unpool"}  # Newer than the first release.
    newer = """DepthwiseConvolution Interpolation NonlinearityBase Sinusoidal StableInstanceNorm
        StackCat StackMean StackSum StackVar ToDenseTensor ToSparseTensor Union"""
    missing -= {f"Minkowski{name}" for name in newer.split()}
    assert missing == {"MinkowskiNetwork"}  # A base for users' classes, with no forward.


def test_sparse_tensors_load_with_weights_only_and_keep_their_levels(release):
    stored = torch.load(release / "tensors.pt", weights_only=True)
    assert_same(as_plain_values(stored["tensors"]), stored["values"], "tensors")
    fine, coarse = stored["tensors"]
    assert torch.equal(sparse.ConvTranspose3d(2, 2, 2, stride=2)(coarse).coords, fine.coords)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote it")
def test_an_exported_program_runs():
    stored = torch.load(LATEST / "exported-values.pt")
    program = torch.export.load(LATEST / "exported.pt2").module()
    assert_same(program(stored["points"]), stored["scores"], "exported")


def test_a_cross_check_file_holds_the_inputs_in_their_strides(release):
    stored = torch.load(release / "cross-check.pt", weights_only=True)
    x, factor = stored.pop("args")
    operator = "stored.ignores_strides.default"
    assert stored == {"format": 1, "operator": operator, "kwargs": {}, "devices": ["cpu"]}
    assert (x.tolist(), x.stride(), factor) == ([[0, 3], [1, 4], [2, 5]], (1, 3), 2.0)


def test_saved_reports_give_the_same_architectures(release, fake_driver):
    reports = [release / "arch.json", release / "selftest.json"]
    command = [sys.executable, "-m", "gridkit", "arch", *reports, "--json"]
    done = subprocess.run(command, env=fake_driver.env(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    expected = json.loads((release / "arch-of-both.json").read_text())
    assert found.keys() >= expected.keys()
    # The toolkit and its findings are those of the machine that reads the reports.
    for field in ["schema", "arch_list", "reasons", "driver", "gpus"]:
        assert found[field] == expected[field]


def named_classes(file):
    with zipfile.ZipFile(file) as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    names = {text for step, text, _ in pickletools.genops(data) if step.name == "GLOBAL"}
    return {tuple(name.split()) for name in names if name.startswith("gridkit")}


@pytest.mark.parametrize("family", ["grid", "native"])
def test_a_model_is_stored_under_public_names_and_an_old_one_needs_only_the_table(release, family):
    for module, name in named_classes(release / f"{family}-whole.pt"):
        home = importlib.import_module(HOMES.get(module, module))
        assert "._" not in home.__name__ and name in home.__all__
    torch.save(load_whole(release, family), file := io.BytesIO())
    assert {module for module, _ in named_classes(file)} <= set(HOMES.values())
