"""The CUDA toolkits on this machine, and a host compiler that works with each."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gridkit.base import environment, process
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.releases import OLDEST_SUPPORTED, Version
from gridkit.toolchain.compilers import Compiler, Family

_USUAL_PLACES = ("usr/local/cuda*", "opt/cuda*", "usr/lib/cuda", "opt/nvidia/hpc_sdk/*/*/cuda/*")

# The math headers are where a toolkit and a newer glibc clash.
_TRIAL = """#include <cmath>
#include <string>
#include <cuda_fp16.h>
__global__ void trial(float* x) { *x = std::floor(*x); }
"""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: Version
    archs: frozenset[Arch]
    cudart: str | None = None  # The static runtime library.
    newest_gcc: int | None = None
    host: Compiler | None = None
    problem: str | None = None  # Why it cannot compile here.

    @property
    def home(self) -> str:
        return str(Path(self.nvcc).parent.parent)

    def __str__(self) -> str:
        return f"CUDA {self.version} ({self.home})"

    def to_json(self) -> dict[str, Any]:
        host = self.host and str(self.host)
        return {"version": str(self.version), "nvcc": self.nvcc, "host_compiler": host}


def _first_file(folders: Iterable[str | Path], name: str) -> Path | None:
    return next((path for f in folders if os.path.isfile(path := Path(f, name))), None)


def _examine(nvcc: Path, env: Mapping[str, str], compilers: Sequence[Compiler]) -> Toolkit:
    def ask(*flags: str) -> str:
        return process.run([str(nvcc), *flags], 60, env).output

    answer = process.run([str(nvcc), "--version"], 60, env)
    release = re.search(r"release (\d+)\.(\d+)", answer.output)
    if not release:
        problem = f"nvcc does not run: {answer.first_error}"
        return Toolkit(str(nvcc), Version(0, 0), frozenset(), problem=problem)

    # nvcc on PATH may be a wrapper or a link, so only nvcc itself knows its folders.
    host = ["-ccbin", compilers[0].executable] if compilers else []
    steps = ask("--dryrun", *host, "-c", "-x", "cu", os.devnull)
    here = re.search(r"^#\$ _HERE_=(.+)$", steps, re.MULTILINE)
    real = _first_file([here[1]] if here else [], "nvcc") or nvcc
    root = real.resolve().parent.parent
    includes = [*re.findall(r'"-I([^"]+)"', steps), root / "include", "/usr/include"]
    libraries = [*re.findall(r'"-L([^"]+)"', steps), root / "lib64", root / "lib"]
    cudart = _first_file([*libraries, *Path("/usr/lib").glob("*-linux-gnu")], "libcudart_static.a")
    config = _first_file(includes, "crt/host_config.h")
    limit = re.search(r"#if __GNUC__ > (\d+)", config.read_text(errors="replace") if config else "")
    numbers = re.findall(r"^sm_(\d+)$", ask("--list-gpu-code"), re.MULTILINE)
    return Toolkit(
        nvcc=str(real.resolve()),
        version=Version(int(release[1]), int(release[2])),
        archs=frozenset(Arch.from_number(int(number)) for number in numbers),
        cudart=str(cudart.resolve()) if cudart else None,
        newest_gcc=int(limit[1]) if limit else None,
    )


def accepts(newest_gcc: int | None, compiler: Compiler) -> bool:
    if compiler.family != Family.GCC or newest_gcc is None:
        return True
    return compiler.version.major <= newest_gcc


def _try_hosts(toolkit: Toolkit, env: Mapping[str, str], compilers: Sequence[Compiler]) -> Toolkit:
    if toolkit.problem or toolkit.version < OLDEST_SUPPORTED:
        return toolkit
    if not toolkit.archs or not toolkit.cudart:
        missing = "libcudart_static.a" if toolkit.archs else "a list of architectures"
        return replace(toolkit, problem=f"it is incomplete: it lacks {missing}")
    # What `gridkit env` chose for an earlier build would override the trial's own choices.
    flags_left = re.sub(r"-(gencode|ccbin)=\S+", "", env.get("NVCC_APPEND_FLAGS", ""))
    env = {**env, "NVCC_APPEND_FLAGS": flags_left}
    problems = []
    with tempfile.TemporaryDirectory(prefix="gridkit-") as folder:
        source = Path(folder, "trial.cu")
        source.write_text(_TRIAL)
        for compiler in compilers:
            if not accepts(toolkit.newest_gcc, compiler):
                problems.append(f"it accepts gcc up to {toolkit.newest_gcc}, not {compiler}")
                continue
            flags = ["-std=c++17", f"-arch=sm_{max(toolkit.archs).number}", "-cubin"]
            files = [str(source), "-o", str(source.with_suffix(".cubin"))]
            trial = process.run(
                [toolkit.nvcc, "-ccbin", compiler.executable, *flags, *files], 180, env
            )
            if trial.ok:
                return replace(toolkit, host=compiler)
            problems.append(f"a trial compile with {compiler} failed: {trial.first_error}")
    return replace(toolkit, problem="; ".join(problems) or "no C++ compiler was found for it")


def examine(nvcc: str, env: Mapping[str, str], compilers: Sequence[Compiler]) -> Toolkit:
    return _try_hosts(_examine(Path(nvcc), env, compilers), env, compilers)


def named_home(env: Mapping[str, str]) -> Path | None:
    value = environment.text(env, "CUDA_HOME")
    return Path(os.path.expanduser(value)).absolute() if value else None


def _candidates(env: Mapping[str, str]) -> list[Path]:
    folders = [Path(folder) for folder in os.get_exec_path(dict(env))]
    folders += [Path(env[name], "bin") for name in ("CUDA_PATH", "CONDA_PREFIX") if env.get(name)]
    for pattern in _USUAL_PLACES:
        folders += sorted(Path("/").glob(f"{pattern}/bin"), reverse=True)
    for site in sys.path:
        folders += Path(site).glob("nvidia/cu[0-9]*/bin")
    found = (Path(folder, "nvcc") for folder in folders)
    return list(dict.fromkeys(nvcc.resolve() for nvcc in found if os.path.isfile(nvcc)))


def discover(
    env: Mapping[str, str], compilers: Sequence[Compiler]
) -> tuple[Toolkit | None, tuple[Toolkit, ...]]:
    """The toolkit in CUDA_HOME, and the others with the one on PATH first."""
    home = named_home(env)
    named = _first_file([home / "bin"] if home else [], "nvcc")
    paths = [*([named.resolve()] if named else []), *_candidates(env)]
    with ThreadPoolExecutor(4) as pool:
        examined = pool.map(lambda nvcc: _examine(nvcc, env, compilers), dict.fromkeys(paths))
        distinct = {toolkit.nvcc: toolkit for toolkit in examined}.values()
        found = tuple(pool.map(lambda toolkit: _try_hosts(toolkit, env, compilers), distinct))
    return (found[0], found[1:]) if named else (None, found)
