import importlib
import os
import sys
import types

import pytest
import torch

import gridkit
import gridkit.compat
from tests.support.helpers import ROOT, python

TRAIN = """
import sys
import torch
import MinkowskiEngine as ME
from spconv.pytorch.utils import PointToVoxel

class Clouds(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, item):
        return ME.utils.sparse_quantize(torch.zeros(5, 3) + item, torch.ones(5, 1))

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(
        Clouds(), 2, num_workers=1, multiprocessing_context="spawn",
        collate_fn=ME.utils.batch_sparse_collate,
    )
    print(ME.__version__, sys.argv[1:], next(iter(loader))[0].tolist())
    sys.exit(7)
"""


def test_nothing_is_shadowed_or_loaded_until_asked_for():
    script = """if True:
        import importlib.util, sys, gridkit.compat
        def ours(name):
            return getattr(importlib.util.find_spec(name), "origin", None) == "gridkit.compat"
        print(ours("spconv"))
        gridkit.compat.install("spconv")
        print(ours("spconv"), ours("MinkowskiEngine"), ours("extensions"), "torch" in sys.modules)
    """
    assert python("-c", script).stdout.split() == ["False", "True", "False", "False", "False"]


@pytest.mark.parametrize("name", ["spconv", "MinkowskiEngine", "extensions.chamfer_dist"])
def test_the_real_library_already_imported_is_an_error(library, name):
    sys.modules[name] = types.ModuleType(name)
    with pytest.raises(gridkit.GridkitError, match=f"{name} is already imported"):
        gridkit.compat.install()
    gridkit.compat.install("grnet" if name == "spconv" else "spconv")


def test_installing_again_keeps_the_modules_and_the_version(library, me04):
    assert library("MinkowskiEngine") is me04 and me04.__version__ == "0.4.3"
    with pytest.raises(gridkit.GridkitError, match=r"already imported as 0\.4"):
        gridkit.compat.install(minkowski_version=0.5)


@pytest.mark.parametrize(
    "options", [{"libraries": ["torchsparse"]}, {"minkowski_version": "0.3"}, {"duplicates": "any"}]
)
def test_bad_choices(library, options):
    with pytest.raises(ValueError, match="expected"):
        gridkit.compat.install(**options)


@pytest.mark.parametrize("regular", [True, False])
def test_grnets_own_folder_keeps_its_other_modules(library, tmp_path, monkeypatch, regular):
    (tmp_path / "extensions" / "gridding").mkdir(parents=True)
    (tmp_path / "extensions" / "gridding" / "__init__.py").write_text("import gridding")
    (tmp_path / "extensions" / "emd.py").write_text("VALUE = 3")
    if regular:
        (tmp_path / "extensions" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert library("extensions.gridding").Gridding(4)(torch.ones(2, 1, 3)).shape == (2, 64)
    assert library("extensions.emd").VALUE == 3


@pytest.mark.parametrize(
    ("statement", "kind", "instead"),
    [
        ("from spconv.utils import Point2VoxelGPU3d", ImportError, "PointToVoxel"),
        ("import spconv.pytorch.quantization", ImportError, "autocast"),
        ("import MinkowskiEngine as m; m.MinkowskiUnheardOf", AttributeError, "Use "),
        ("from extensions.gridding import GriddingFunction", ImportError, r"Gridding\(scale\)"),
        (
            "import MinkowskiEngine as m; m.CoordinateManager(3).get_coords",
            AttributeError,
            "get_coordi",
        ),
    ],
)
def test_an_unsupported_name_says_so_and_names_another(spconv, statement, kind, instead):
    with pytest.raises(kind, match=f"(?s)not supported.*{instead}"):
        exec(statement)


def test_what_frameworks_probe(library, spconv):
    top = library("spconv")
    assert float(top.__version__[2:]) >= 2.2
    top.constants.SPCONV_USE_DIRECT_TABLE = False
    assert issubclass(spconv.SubMConv2d, spconv.conv.SparseConvolution)
    assert spconv.modules.is_spconv_module(spconv.SparseMaxPool3d(2))
    assert not hasattr(spconv, "__wrapped__")
    names = {}
    exec("from MinkowskiEngine import *", names)
    assert {"SparseTensor", "MinkowskiReLU", "utils", "MinkowskiFunctional"} <= set(names)


def test_an_unedited_script_and_its_spawned_workers(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "sitecustomize.py").write_text("import sys; print('theirs', file=sys.stderr)")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    arguments = ["--libraries", "x", "--", "-m", "--help"]
    command = ["--minkowski-version", "0.4", "train.py", *arguments]
    done = python("-u", "-m", "gridkit.compat", *command, env=env, cwd=tmp_path)
    assert done.stdout == f"0.4.3 {arguments} [[0, 0, 0, 0], [1, 1, 1, 1]]\n", done.stderr
    assert done.returncode == 7 and done.stderr.count("theirs") >= 3


def test_a_module_with_only_some_libraries(tmp_path):
    (tmp_path / "probe.py").write_text("import spconv; print('found'); import MinkowskiEngine")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = python("-m", "gridkit.compat", "--libraries=spconv", "-m", "probe", env=env)
    assert done.stdout == "found\n" and "No module named 'MinkowskiEngine'" in done.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "0.5 2 theirs"),
        ("--minkowski-version 0.4 --spconv-version 1.2 --torchsparse-version 1.4", "0.4 1.2 1.4"),
        ("--minkowski-version=0.5 --spconv-version=2 --torchsparse-version=2.1", "0.5 2 2.1"),
        ("--libraries spconv --spconv-version 1 --torchsparse-version v1.4.0", "0.5 1.2 1.4"),
    ],
)
def test_the_flags_choose_versions_and_leave_a_real_torchsparse_alone(tmp_path, flags, expected):
    (tmp_path / "torchsparse.py").touch()
    # Importing a drop-in would load torch, which takes seconds.
    script = """if True:
        from importlib.util import find_spec
        from gridkit.compat import _settings as chosen
        assert find_spec("spconv").origin == "gridkit.compat"
        is_ours = find_spec("torchsparse").origin == "gridkit.compat"
        torchsparse = chosen.torchsparse_version if is_ours else "theirs"
        print(chosen.minkowski_version, chosen.spconv_version, torchsparse)
    """
    (tmp_path / "probe.py").write_text(script)
    done = python("-m", "gridkit.compat", *flags.split(), tmp_path / "probe.py")
    assert done.stdout == f"{expected}\n", done.stderr


def test_a_real_torchsparse_works_beside_the_other_drop_ins(library, tmp_path, monkeypatch):
    (tmp_path / "torchsparse").mkdir()
    for name in ("__init__", "nn"):
        (tmp_path / "torchsparse" / f"{name}.py").write_text("IS_REAL = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("torchsparse").IS_REAL
    assert library("spconv.pytorch").SubMConv3d(1, 1, 3).in_channels == 1
    assert library("torchsparse.nn").IS_REAL
    with pytest.raises(gridkit.GridkitError, match="torchsparse is already imported"):
        gridkit.compat.install(torchsparse_version="2.1")


def test_torchsparse_keeps_its_version_once_imported(library):
    top = library("torchsparse", torchsparse_version=1.4)
    assert library("torchsparse") is top and top.__version__ == "1.4.0"
    with pytest.raises(gridkit.GridkitError, match=r"already imported as 1\.4"):
        gridkit.compat.install(torchsparse_version="2.1")


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--libraries", "nope", "x.py"],
        ["missing.py"],
        ["--libraries", "torchsparse", "-m", "this"],
        ["--torchsparse-version", "2", "-m", "this"],
        ["--spconv-version", "3", "-m", "this"],
    ],
)
def test_wrong_usage(arguments):
    assert python("-m", "gridkit.compat", *arguments).returncode == 2


def test_a_programs_own_module_wins_over_a_file_of_minkowski_engine(library, tmp_path, monkeypatch):
    (tmp_path / "MinkowskiOps.py").write_text("OWN = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert library("MinkowskiOps").OWN
    assert library("MinkowskiEngine.MinkowskiOps").cat is library("MinkowskiEngine").cat
