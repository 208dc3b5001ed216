import importlib
import struct
import sys

import lzf
import numpy as np
import pytest

from tests.support.helpers import ROOT

# Whole millimetres, which every format holds.
POINTS = np.random.default_rng(0).integers(-9000, 9000, (50, 3)) / 1000
UTM = np.array([456_000, 5_428_000, 110])
WITH_INTENSITY = np.column_stack([POINTS, np.arange(50)]).astype(np.float32)
AS_TEXT = "".join(f"{x} {y} {z} {intensity}\n" for x, y, z, intensity in WITH_INTENSITY).encode()


def ply(encoding, body):
    fields = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity"))
    return f"ply\nformat {encoding} 1.0\nelement vertex 50\n{fields}end_header\n".encode() + body


def pcd(encoding, body):
    header = "VERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
    header += f"WIDTH 50\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 50\nDATA {encoding}\n"
    return header.encode() + body


def compressed(columns):
    packed = lzf.compress(columns, 2 * len(columns))
    return struct.pack("<II", len(packed), len(columns)) + packed


def as_text(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist()).encode()


TEXT_PLY, TEXT_PCD = ply("ascii", AS_TEXT), pcd("ascii", AS_TEXT)
FACE = b"element face 1\nproperty list uchar int vertex_indices\nend_header"
CAMERA = b"element camera 1\nproperty float64 focus\nelement vertex"
# A field of two values and two of padding come before and between the coordinates.
WIDE = np.column_stack([np.ones((50, 3)), POINTS[:, :2], np.ones(50), POINTS[:, 2]])
WIDE_HEADER = (
    b"FIELDS uv _ x y _ z\nSIZE 8 8 8 8 8 8\nTYPE F F F F F F\nCOUNT 2 1 1 1 1 1\nPOINTS 50\n"
)
FILES = {
    "kitti.bin": WITH_INTENSITY.tobytes(),
    "nuscenes.pcd.bin": np.column_stack([WITH_INTENSITY, WITH_INTENSITY[:, 3]]).tobytes(),
    "text.ply": TEXT_PLY,
    "windows.ply": b"\xef\xbb\xbf" + TEXT_PLY.replace(b"\n", b"\r\n") + b"\r\n",
    "latin-1.ply": TEXT_PLY.replace(b"element", b"comment J\xfcrgen\nelement"),
    "mesh.ply": TEXT_PLY.replace(b"end_header", FACE) + b"3 0 1 2\n",
    "camera.ply": ply("ascii", b"1\n" + AS_TEXT).replace(b"element vertex", CAMERA),
    "binary-camera.ply": ply("binary_little_endian", bytes(8) + WITH_INTENSITY.tobytes()).replace(
        b"element vertex", CAMERA
    ),
    "utm.ply": ply("ascii", as_text(np.column_stack([POINTS + UTM, np.ones(50)]))),
    "little.PLY": ply("binary_little_endian", WITH_INTENSITY.tobytes()),
    "big.ply": ply("binary_big_endian", WITH_INTENSITY.astype(">f4").tobytes()),
    "text.pcd": TEXT_PCD,
    "old.pcd": TEXT_PCD.replace(b"0.7\nFIELDS", b".5\nFIELDS").replace(b"COUNT 1 1 1 1\n", b""),
    "tabs.pcd": b"# J\xfcrgen\n" + TEXT_PCD.replace(b" ", b"\t").replace(b"\n", b" \n"),
    "utm.pcd": pcd("ascii", as_text(np.column_stack([POINTS + UTM, np.ones(50)]))),
    "compressed.pcd": pcd("binary_compressed", compressed(WITH_INTENSITY.T.tobytes())),
    "wide.pcd": WIDE_HEADER + b"DATA ascii\n" + as_text(WIDE),
    "binary-wide.pcd": WIDE_HEADER + b"DATA binary\n" + WIDE.tobytes(),
    "binary.pcd": pcd("binary", WITH_INTENSITY.tobytes()),
}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("scan_files").load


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


def test_each_format_gives_the_centred_points(load, scan):
    np.testing.assert_allclose(load(scan), POINTS - POINTS.mean(0), atol=2e-6, rtol=0)


def test_a_truncated_file_is_refused(load, scan):
    scan.write_bytes(scan.read_bytes()[:-102])
    with pytest.raises(SystemExit, match="export it again"):
        load(scan)


COLOURED = np.array([10, 10, 10, 200, 200, 200])
FORTY_ROWS = b"".join(AS_TEXT.splitlines(keepends=True)[:40])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("short.ply", ply("ascii", FORTY_ROWS), "40 rows, where its header states 50"),
        ("short.pcd", pcd("ascii", FORTY_ROWS), "40 rows, where its header states 50"),
        ("long.ply", ply("ascii", AS_TEXT * 2), "100 rows, where its header states 50"),
        ("narrow.pcd", pcd("ascii", as_text(POINTS)), "3 columns, where its header states 4"),
        ("flat.ply", TEXT_PLY.replace(b"float z", b"float w"), "no x, y and z"),
        ("list.ply", TEXT_PLY.replace(b"float intensity", b"list uchar int a"), "list property"),
        ("page.ply", b"<html>", "no header"),
        ("xyz.bin", POINTS[:48].astype("<f4").tobytes(), "negative intensities"),
        ("colours.bin", np.float32(POINTS[:, [0, 1, 2] * 2] + COLOURED).tobytes(), "rows of 6"),
        ("double.bin", POINTS.tobytes(), "negative intensities"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_could_be_misread_is_refused(load, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=words):
        load(tmp_path / name)


@pytest.mark.parametrize("columns", [3, 4, 9])
def test_an_array_needs_a_row_for_each_point(load, tmp_path, columns):
    path, array = tmp_path / "scan.npy", np.pad(POINTS + UTM, [(0, 0), (0, columns - 3)])
    np.save(path, array)
    np.testing.assert_allclose(load(path), POINTS - POINTS.mean(0), atol=2e-6, rtol=0)
    np.save(path, array.T)
    with pytest.raises(SystemExit, match=rf"(?s)found \[{columns}, 50\].*transpose"):
        load(path)


def test_a_missing_library_is_named(load, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lzf", None)
    (tmp_path / "scan.pcd").write_bytes(FILES["compressed.pcd"])
    with pytest.raises(SystemExit, match="pip install 'python-neo-lzf'"):
        load(tmp_path / "scan.pcd")


def test_another_kind_of_file_is_refused(load, tmp_path):
    with pytest.raises(SystemExit, match=r"expected one of \.npy"):
        load(tmp_path / "scan.e57")
