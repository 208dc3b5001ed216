import runpy
import sys

import numpy as np
import pytest

from tests.support.helpers import ROOT

load = runpy.run_path(str(ROOT / "examples/scan_files.py"))["load"]

# Whole millimetres, which every format holds.
POINTS = np.random.default_rng(0).integers(-9000, 9000, (50, 3)) / 1000
WITH_INTENSITY = np.column_stack([POINTS, np.arange(50)]).astype(np.float32)
AS_TEXT = "".join(f"{x} {y} {z} {intensity}\n" for x, y, z, intensity in WITH_INTENSITY).encode()


def ply(encoding, body):
    fields = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity"))
    return f"ply\nformat {encoding} 1.0\nelement vertex 50\n{fields}end_header\n".encode() + body


def pcd(encoding, body):
    header = "VERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
    header += f"WIDTH 50\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 50\nDATA {encoding}\n"
    return header.encode() + body


FILES = {
    "kitti.bin": WITH_INTENSITY.tobytes(),
    "nuscenes.pcd.bin": np.column_stack([WITH_INTENSITY, WITH_INTENSITY[:, 3]]).tobytes(),
    "text.ply": ply("ascii", AS_TEXT),
    "little.PLY": ply("binary_little_endian", WITH_INTENSITY.tobytes()),
    "big.ply": ply("binary_big_endian", WITH_INTENSITY.astype(">f4").tobytes()),
    "text.pcd": pcd("ascii", AS_TEXT),
    "binary.pcd": pcd("binary", WITH_INTENSITY.tobytes()),
}


@pytest.fixture(params=[*FILES, "survey.las", "survey.laz"])
def scan(request, tmp_path):
    path = tmp_path / request.param
    if request.param in FILES:
        path.write_bytes(FILES[request.param])
        return path
    import laspy

    header = laspy.LasHeader()
    header.scales, header.offsets = np.full(3, 0.001), np.full(3, 4e6)
    survey = laspy.LasData(header)
    survey.xyz = POINTS + 4e6
    survey.write(path)
    return path


def test_each_format_gives_the_centred_points(scan):
    np.testing.assert_allclose(load(scan), POINTS - POINTS.mean(0), atol=2e-6, rtol=0)


def test_a_truncated_file_is_refused(scan):
    scan.write_bytes(scan.read_bytes()[:-102])
    with pytest.raises(SystemExit, match="export it again"):
        load(scan)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypcd4", None)
    with pytest.raises(SystemExit, match="pip install 'pypcd4'"):
        load(tmp_path / "scan.pcd")


def test_another_kind_of_file_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"expected one of \.npy"):
        load(tmp_path / "scan.e57")
