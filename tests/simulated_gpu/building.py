"""Builds the simulated GPU for the torch of this environment, and keeps it in build/."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import yaml

from tests.support.fake_driver import FakeDriver

HERE = Path(__file__).parent
FOLDER = HERE.parents[1] / "build" / "simulated_gpu"

# These are composite, and would reach CUDA code without another trip through the dispatcher.
_ALSO_REPLACED = ("copy_", "convolution", "convolution_backward")


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent.resolve()


def _cuda_operators():
    """For each operator with a CUDA kernel, whether it refuses even a CPU tensor without axes."""
    listing = torch_folder().parent / "torchgen/packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(listing.read_text(), yaml.CSafeLoader)
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def has_cuda_kernel(entry):
        keys = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
        if "CUDA" in keys or "ufunc_inner_loop" in entry:
            return True
        delegate = entry.get("structured_delegate")
        return delegate is not None and has_cuda_kernel(by_name[delegate])

    def is_strict(entry):
        structured = "structured" in entry or "structured_delegate" in entry
        return not structured and entry.get("device_check") != "NoCheck"

    strict = {name: is_strict(entry) for name, entry in by_name.items() if has_cuda_kernel(entry)}
    return strict | dict.fromkeys(_ALSO_REPLACED, False)


def _compile_backend(library):
    torch = torch_folder()
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Werror"]
    command += ["-isystem", torch / "include", "-isystem", sysconfig.get_path("include")]
    command += [HERE / "backend/module.cpp", "-o", library, "-L", torch / "lib"]
    command += ["-Xlinker", f"-rpath={torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl"]
    subprocess.run(command, check=True)


def _key():
    """Changes with everything that the build reads."""
    digest = hashlib.sha256(f"{torch_folder()} {sys.version}".encode())
    drivers = (HERE.parent / "support").glob("fake_driver.*")
    for source in sorted([Path(__file__), *drivers, *(HERE / "backend").iterdir()]):
        digest.update(source.read_bytes())
    return f"torch-{importlib.metadata.version('torch')}-{digest.hexdigest()[:12]}"


def build():
    """The folder with backend.so, operators.json and the fake driver."""
    folder = FOLDER / _key()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        operators = folder / "operators.json"  # Written last, so it marks a whole build.
        if not operators.exists():
            print("Building the simulated GPU, once for this torch.", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            FakeDriver(folder)
            _compile_backend(folder / "backend.so")
            operators.write_text(json.dumps(_cuda_operators()))
    return folder
