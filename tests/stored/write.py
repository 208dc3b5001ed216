"""Writes what users store, and what the release computes from it, into a folder.

Each folder's files come from the commit of its name, with torch 2.13 on the CPU. Never write them
again with later code. Give each release a folder of its own, from a built checkout of it:

    PYTHONPATH=CHECKOUT python tests/stored/write.py tests/stored/COMMIT

The GPUs in the reports are those of the tests' fake driver.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from cases import FAMILIES, as_plain_values, coordinates, features_for

import gridkit.compat
import gridkit.testing
from gridkit import sparse
from tests.support.fake_driver import FakeDriver


def write_family(folder, family):
    cases = FAMILIES[family]()
    state_dicts = {}
    for name, (layer, _) in cases.items():
        if isinstance(layer, torch.nn.Module):
            state_dicts[name] = layer.eval().state_dict()
            # No value keeps its default, which a layer that failed to load would have too.
            for value in state_dicts[name].values():
                if value.is_floating_point():
                    value += torch.rand_like(value) / 4
    torch.save(cases, folder / f"{family}-whole.pt")
    torch.save(state_dicts, folder / f"{family}-state-dicts.pt")
    outputs = {name: as_plain_values(layer(*inputs)) for name, (layer, inputs) in cases.items()}
    torch.save(outputs, folder / f"{family}-outputs.pt")


def write_sparse_tensors(folder):
    coords = coordinates(3)
    fine = sparse.SparseTensor(features_for(coords), coords, shape=6, batch_size=3)
    tensors = [fine, sparse.MaxPool(2)(fine)]
    torch.save({"tensors": tensors, "values": as_plain_values(tensors)}, folder / "tensors.pt")


class _Segmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = sparse.Sequential(
            sparse.Conv3d(3, 4, 3),
            sparse.BatchNorm(4),
            sparse.Conv3d(4, 4, 2, 2),
            sparse.Conv3d(4, 4, 3, 2, expand=True),
            sparse.ConvTranspose3d(4, 4, 3, 2),
            sparse.MaxPool(3, 1),
            sparse.ConvTranspose3d(4, 2, 2, 2),
        )

    def forward(self, points):
        x, _ = sparse.voxelize(points, 0.2, points)
        return sparse.devoxelize(self.layers(x), points, 0.2, mode="trilinear")


def write_exported(folder):
    """An exported program names gridkit's operators."""
    network, points = _Segmenter().eval(), torch.rand(70, 3)
    shapes = [{0: torch.export.Dim("points")}]
    program = torch.export.export(network, (torch.rand(50, 3),), dynamic_shapes=shapes)
    for node in program.graph.nodes:  # They hold this machine's paths.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "exported.pt2")
    torch.save({"points": points, "scores": network(points)}, folder / "exported-values.pt")


def write_cross_check(folder):
    @torch.library.custom_op("stored::ignores_strides", mutates_args=())
    def ignores_strides(x: torch.Tensor, factor: float) -> torch.Tensor:
        return x.as_strided(x.shape, (x.shape[1], 1)) * factor

    try:
        with gridkit.testing.cross_check(folder):
            ignores_strides(torch.arange(6.0).view(2, 3).T, 2.0)
    except gridkit.testing.CrossCheckError as error:
        error.path.rename(folder / "cross-check.pt")


def write_reports(folder):
    """The reports that `gridkit arch` and `gridkit doctor` read back."""
    with tempfile.TemporaryDirectory() as scratch:
        driver = FakeDriver(Path(scratch))

        def run(*arguments, env):
            command = [sys.executable, "-m", "gridkit", *arguments, "--json"]
            done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
            return json.loads(done.stdout)

        def save(name, report):
            (folder / name).write_text(json.dumps(report) + "\n")

        save("arch.json", run("arch", env=driver.env(75, 86, cuda=12040)))
        save("selftest.json", run("selftest", env=driver.env(90)))
        save("arch-of-both.json", run("arch", "arch.json", "selftest.json", env=driver.env()))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    gridkit.compat.install()
    torch.manual_seed(0)
    with torch.no_grad():
        for family in FAMILIES:
            write_family(folder, family)
        write_sparse_tensors(folder)
        write_exported(folder)
    write_cross_check(folder)
    write_reports(folder)
