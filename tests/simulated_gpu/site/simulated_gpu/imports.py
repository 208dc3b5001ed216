"""Steps in when torch and gridkit load their binaries. Other processes pay nothing."""

import ctypes
import importlib.util
import json
import os
import sys
from pathlib import Path

BACKEND = "simulated_gpu.backend"


def part(name):
    return Path(json.loads(os.environ["GRIDKIT_SIMULATED_PARTS"])[name])


def _before_torch_starts(spec):
    torch = Path(spec.origin).parent.resolve()
    if torch != part("torch"):
        raise ImportError(
            f"The simulated GPU was built for the torch in {part('torch')}, found {torch}.\n"
            "Activate that environment before you run scripts/simulated_gpu.sh."
        )
    # The kernel that is registered last wins, so a CUDA build's own have to come first.
    if (torch / "lib/libtorch_cuda.so").exists():
        ctypes.CDLL(str(torch / "lib/libtorch_cuda.so"))
    found = importlib.util.spec_from_file_location(BACKEND, part("backend") / "backend.so")
    backend = sys.modules[BACKEND] = importlib.util.module_from_spec(found)
    found.loader.exec_module(backend)
    backend.install()
    backend.implement(json.loads((part("backend") / "operators.json").read_text()))


def _after_import(module):
    if module.__name__ == "torch._C":
        importlib.import_module("simulated_gpu.bindings").supply(module)
    elif module.__name__ == "torch":
        importlib.import_module("simulated_gpu.bindings").finish(module)
    else:
        importlib.import_module("simulated_gpu.kernels").emulate_cuda_binary(module)


class _Finder:
    def find_spec(self, name, path, target=None):
        if name not in ("torch", "torch._C", "gridkit.build.loader"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        if name == "torch._C":
            _before_torch_starts(spec)
        execute = spec.loader.exec_module

        def execute_and_step_in(module):
            execute(module)
            _after_import(module)

        spec.loader.exec_module = execute_and_step_in
        return spec


def watch():
    sys.meta_path.insert(0, _Finder())
