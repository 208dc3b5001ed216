"""Models on the drop-ins are exported and compiled whole, and one graph serves every cloud."""

import copy
import io

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.compat.models import MODELS, Model, cloud, make
from tests.support.helpers import INDUCTOR

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
each_model = pytest.mark.parametrize("name", MODELS)
OTHERS = cloud(0.1, seed=1), cloud(0.01, seed=2)
SMALLEST = cloud(0), tuple(part[:1] for part in cloud(0.1))


@pytest.fixture(autouse=True)
def _new_compiler():
    torch.compiler.reset()


def exported(model, **options):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(model, cloud(0.03), dynamic_shapes=(rows, rows), **options)


@each_model
def test_an_exported_model_is_stored_and_serves_other_clouds(library, name):
    model = make(name, library)
    torch.export.save(exported(model).run_decompositions(), file := io.BytesIO())
    program = torch.export.load(file).module()
    for given in (*OTHERS, *SMALLEST):
        torch.testing.assert_close(program(*given), model(*given))


@each_model
def test_one_graph_serves_other_clouds(library, name):
    model, first = make(name, library), cloud(0.03)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for part in first:
        torch._dynamo.mark_dynamic(part, 0)
    with torch.no_grad():
        compiled(*first)
        with torch.compiler.set_stance("fail_on_recompile"):
            for given in OTHERS:
                torch.testing.assert_close(compiled(*given), model(*given))


@pytest.mark.parametrize("name", ["spconv_unet", "minkowski_unet", "torchsparse_unet"])
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_compiled_training_step(library, name, backend):
    model = make(name, library).train()
    twin = copy.deepcopy(model)
    for each in (model, torch.compile(twin, fullgraph=True, backend=backend)):
        results = each(*OTHERS[0])
        sum(out.square().mean() for out in results if out.is_floating_point()).backward()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    for found, expected in zip(twin.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minkowski_unet", "torchsparse_points_and_voxels"])
def test_inductor_compiles_for_an_empty_cloud(library, name):
    model = make(name, library)
    with torch.no_grad():
        found = torch.compile(model, fullgraph=True)(*cloud(0))
        torch.testing.assert_close(found, model(*cloud(0)))


def kinds(library):
    """For each library: a tensor from features and coordinates, two layers, and its two parts."""
    sp, me = library("spconv.pytorch"), library("MinkowskiEngine")
    ts = library("torchsparse", torchsparse_version="2.1")
    return {
        "spconv": (
            lambda *parts: sp.SparseConvTensor(*parts, [40] * 3, 2),
            sp.SparseConv3d(3, 4, 2, 2, indice_key="a"),
            sp.SparseInverseConv3d(4, 3, 2, indice_key="a"),
            lambda x: (x.features, x.indices, x.spatial_shape),
        ),
        "minkowski": (
            me.SparseTensor,
            me.MinkowskiConvolution(3, 4, 2, 2, dimension=3),
            me.MinkowskiConvolutionTranspose(4, 3, 2, 2, dimension=3),
            lambda x: (x.F, x.C, x.tensor_stride),
        ),
        "torchsparse": (
            ts.SparseTensor,
            ts.nn.Conv3d(3, 4, 2, 2),
            ts.nn.Conv3d(4, 3, 2, 2, transposed=True),
            lambda x: (x.F, x.C, x.stride),
        ),
    }


@pytest.fixture(params=["spconv", "minkowski", "torchsparse"])
def kind(request, library):
    return kinds(library)[request.param]


def test_a_sparse_tensor_is_an_argument_and_a_result(kind, caplog):
    caplog.set_level("ERROR", "torch._export.serde.serialize")  # It cannot format its own warning.
    tensor, down, _, parts = kind
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(down, (tensor(*cloud(0.03)),), dynamic_shapes=([rows, rows],))
    torch.export.save(program, file := io.BytesIO())
    for module in (program.module(), torch.export.load(file).module()):
        for given in (*OTHERS, *SMALLEST):
            torch.testing.assert_close(parts(module(tensor(*given))), parts(down(tensor(*given))))


def test_a_tensor_that_is_mapped_as_a_tree_keeps_its_way_back(kind):
    tensor, down, up, parts = kind
    coarse = down(tensor(*OTHERS[0]))
    torch.testing.assert_close(parts(up(pytree.tree_map(torch.clone, coarse))), parts(up(coarse)))
    shapes = pytree.tree_map(lambda leaf: leaf.dim(), coarse)
    assert pytree.tree_leaves(shapes) == [2, 2]


def test_levels_and_changes_cross_graph_breaks(kind):
    tensor, down, up, parts = kind

    def run(features, coords):
        coarse = down(tensor(features, coords))
        torch._dynamo.graph_break()
        fine = up(coarse)
        first = down(fine)
        torch.compiler.disable(lambda: parts(fine)[1][:, 1].mul_(2))()
        return parts(first), parts(down(fine))

    compiled = torch.compile(run, backend="eager")
    for features, coords in OTHERS:
        torch.testing.assert_close(
            compiled(features, coords.clone()), run(features, coords.clone())
        )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("spconv_unet", lambda coords: coords + 1, "batch index outside"),
        ("spconv_unet", lambda coords: coords // 2, "repeats row"),
        ("minkowski_field", lambda coords: coords * 2**22, "that their dtype resolves"),
        ("torchsparse_unet", lambda coords: -coords, "batch index outside"),
    ],
)
def test_an_exported_model_refuses_what_the_eager_one_does(library, name, change, message):
    program, (features, coords) = exported(make(name, library)).module(), OTHERS[0]
    with pytest.raises(ValueError, match=message):
        program(features, change(coords))


def test_a_list_of_clouds_is_refused_with_advice(me):
    model = Model(lambda _, *parts: me.SparseTensor(*parts).decomposed_features)
    with pytest.raises(RuntimeError, match=r"fixed number of clouds.*\nReturn F and C"):
        exported(model)


def test_an_exported_transposed_layer_refuses_rows_in_another_order(library):
    tensor, down, up, _ = kinds(library)["torchsparse"]

    def run(self, features, coords):
        x = self.down(tensor(features, coords))
        x.C = x.C.flip(0)
        return self.up(x).F

    with pytest.raises(ValueError, match="coordinates that the earlier layer returned"):
        exported(Model(run, down=down, up=up)).module()(*OTHERS[0])


def test_torchs_own_batch_norm_is_as_it_was_after_a_trace(library):
    exported(make("spconv_unet", library))
    norm, rows = torch.nn.BatchNorm1d(3), torch.randn(5, 3)
    program = torch.export.export(norm.eval(), (rows,)).run_decompositions()
    assert "_native_batch_norm_legit_no_training" in str(program.graph)
    for each in (norm.train(), torch.jit.script(norm)):
        assert each(rows).shape == (5, 3)
        with pytest.raises((ValueError, torch.jit.Error), match="more than 1 value"):
            each(rows[:1])
