import os
import shutil
import subprocess
from pathlib import Path

_SETTINGS = ("GRIDKIT_", "CUDA_VISIBLE_", "TORCH_CUDA_", "FORCE_CUDA", "MAX_JOBS")
_SETTINGS += ("SLURM", "RANK", "WORLD_SIZE", "FAKE_")
_KINDS = {"whole": [], "essentials": ["-DESSENTIALS_ONLY"], "before-11.4": ["-DBEFORE_CUDA_11_4"]}


class FakeDriver:
    """Makes environments in which child processes see GPUs that do not exist."""

    def __init__(self, folder):
        self.folder = folder
        for name, flags in _KINDS.items():
            (folder / name).mkdir()
            library = folder / name / "libcuda.so.1"
            source = Path(__file__).with_suffix(".c")
            subprocess.run(["gcc", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
            shutil.copy(library, folder / name / "libnvidia-ml.so.1")

    def env(self, *gpus, cuda=13090, fault="", kind="whole", **variables):
        """`gpus` are capabilities, such as 86. `fault` is "hang", "crash" or cuInit's error.

        Among `variables`, FAKE_NAME is the whole name of every GPU, FAKE_SLICES_<n> divides GPU n
        into that many MIG slices, and CUDA_VISIBLE_DEVICES is a list of indices.
        FAKE_CONTEXT_FAULT, FAKE_LOAD and FAKE_SECOND_KERNEL are what those calls return.
        """
        env = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
        env |= {f"FAKE_GPU_{index}": str(number) for index, number in enumerate(gpus)}
        env |= {"FAKE_COUNT": str(len(gpus)), "FAKE_CUDA": str(cuda), "FAKE_FAULT": str(fault)}
        search = [str(self.folder / kind), *filter(None, [env.get("LD_LIBRARY_PATH")])]
        return env | {"LD_LIBRARY_PATH": os.pathsep.join(search)} | variables
