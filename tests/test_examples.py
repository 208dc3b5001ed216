import json
import re

import numpy as np
import pytest

from tests.support.helpers import ROOT, python
from tests.support.onnx_models import needs_onnx


def test_grid_cloud_makes_a_cloud_keeps_its_mass_and_draws_it(tmp_path):
    result = python(ROOT / "examples/grid_cloud.py", cwd=tmp_path)
    assert "of 5,000 (100.0000%)" in result.stdout, result.stderr
    assert (tmp_path / "grid_cloud.png").read_bytes().startswith(b"\x89PNG")


def test_grid_cloud_reads_a_survey_with_intensity_and_gaps(tmp_path):
    cloud = np.random.default_rng(0).random((100, 4)) + 4e6
    cloud[7] = np.nan
    np.save(tmp_path / "cloud.npy", cloud)
    result = python(ROOT / "examples/grid_cloud.py", "cloud.npy", cwd=tmp_path)
    assert "of 99 (100.0000%)" in result.stdout, result.stderr


@pytest.mark.parametrize("shape", [None, (3, 50)])
def test_grid_cloud_refuses_what_is_no_cloud(tmp_path, shape):
    if shape:
        np.save(tmp_path / "cloud.npy", np.ones(shape))
    result = python(ROOT / "examples/grid_cloud.py", "cloud.npy", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("cloud.npy: expected a .npy file")


def test_segment_lowers_the_loss_and_draws(tmp_path):
    result = python(ROOT / "examples/segment.py", "--voxel=0.06", "--steps=20", cwd=tmp_path)
    first, last = map(float, re.search(r"from (\S+) to (\S+)", result.stdout).groups())
    assert last < first / 2
    assert (tmp_path / "segment.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_benchmarks_contenders_agree(tmp_path):
    np.save(tmp_path / "a cloud.npy", np.random.default_rng(0).random((1500, 4)))
    flags = "a cloud.npy:0.04", "--rounds=2", "--json=out.json", "--plot=out.png"
    result = python(ROOT / "scripts/benchmarks/benchmark.py", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert {"gridkit", "PyTorch"} <= report["results"][0]["contenders"].keys()
    assert len(report["summary"]) > 8 and report["sgemm_gflops"] > 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@needs_onnx
def test_onnx_runtime_is_timed_beside_the_others(tmp_path):
    np.save(tmp_path / "cloud.npy", np.random.default_rng(0).random((1500, 4)))
    flags = "cloud.npy:0.04", "--rounds=2", "--threads=1"
    result = python(ROOT / "scripts/benchmarks/onnx_runtime.py", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (row,) = (line for line in result.stdout.splitlines() if line.startswith("U-Net"))
    assert min(map(float, row.split()[1:4])) > 0


def test_overhead_compares_each_layer_with_its_yardstick(real_device):
    result = python(
        ROOT / "scripts/benchmarks/overhead.py", "--rounds=1", f"--device={real_device}"
    )
    assert result.returncode == 0, result.stderr
    rows = {line[:27].strip(): line[27:].split(None, 6) for line in result.stdout.splitlines()[1:]}
    assert len(rows) == 10
    for *cells, beside in rows.values():
        ratio = float(cells[0]) / float(rows[beside][0])
        assert float(cells[1]) == pytest.approx(ratio, rel=0.05)


def on_both_devices(tmp_path, example, *flags):
    """What an example prints on the CPU and on the GPU, for one rough sheet of points."""
    points = np.random.default_rng(0).random((400, 3)) * [1, 0.3, 1]
    points[:, 1] *= points[:, 0]
    np.save(tmp_path / "cloud.npy", points)
    printed = []
    for device in ("cpu", "cuda"):
        command = ROOT / "examples" / example, "cloud.npy", f"--device={device}", *flags
        result = python(*command, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert f"on {device}" in result.stdout
        printed.append(result.stdout.splitlines())
    return printed


@pytest.mark.gpu
def test_grid_cloud_on_a_gpu_agrees_with_the_cpu(tmp_path):
    on_cpu, on_gpu = on_both_devices(tmp_path, "grid_cloud.py", "--scale=16")
    assert on_gpu[1:] == on_cpu[1:]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--half"]])
def test_segment_on_a_gpu_agrees_with_the_cpu(tmp_path, flags):
    printed = on_both_devices(tmp_path, "segment.py", "--voxel=0.08", "--steps=2", *flags)
    on_cpu, on_gpu = (re.search(r"from (\S+) to (\S+)", "\n".join(lines)) for lines in printed)
    for step in (1, 2):
        assert float(on_gpu[step]) == pytest.approx(float(on_cpu[step]), rel=0.01)
