import json
import shutil
import struct
import subprocess

from gridkit.build import loader, store
from gridkit.build.record import PACKAGE


def _container(cubins, ptx, flags=0):
    """The headers of one container, as nvcc 13.0 writes them, without any code."""
    kinds = [(2, number) for number in cubins] + [(1, number) for number in ptx]
    entries = b"".join(
        struct.pack("<H2xIQ8xHHI8xQ16x", kind, 64, 0, 0, 9, n, flags) for kind, n in kinds
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def _fatbin(cubins, ptx):
    """With the part for 9.0a that a build for 9.0 has."""
    return _container(cubins, ptx) + (_container([90], [], 0x100000) if 90 in cubins else b"")


def stage(folder, cuda=None, cubins=(80,), ptx=()):
    """A copy of the installed CPU binaries, with `cuda` labelled as holding this device code."""
    package = folder / PACKAGE
    left_out = shutil.ignore_patterns("cuda.so", "csrc", "include")
    shutil.copytree(loader._installation()[0], package, ignore=left_out)
    record = json.loads((package / "build.json").read_text())
    toolkit = {"version": "13.0", "nvcc": "nvcc", "host_compiler": None}
    record["plan"]["toolkit"] = toolkit if cuda else None
    (package / "build.json").write_text(json.dumps(record))
    if cuda:
        (folder / "fatbin").write_bytes(_fatbin(cubins, ptx))
        section = f".nv_fatbin={folder / 'fatbin'}"
        subprocess.run(["objcopy", "--add-section", section, cuda, package / "cuda.so"], check=True)
    return package


def stage_rebuild(folder, shelf, cuda, cubins, ptx=(), version="13.0"):
    """An entry of the cache, as if `gridkit rebuild` had made it."""
    package = stage(folder, cuda, cubins, ptx)
    record = json.loads((package / "build.json").read_text())
    record["plan"]["arch_list"] = ";".join(str(number / 10) for number in cubins)
    record["plan"]["toolkit"]["version"] = version
    (package / "build.json").write_text(json.dumps(record))
    return store.keep(package, shelf)
