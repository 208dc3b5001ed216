"""The settings under which torch's builder makes a binary of other people's code that runs."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.errors import Code, Finding, FindingError
from gridkit.toolchain import coverage, torch_archs
from gridkit.toolchain.arch import VARIABLE, Target, format_list, gencode_flags, torch_accepts
from gridkit.toolchain.choice import choose
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.fatbin import DeviceCode
from gridkit.toolchain.machine import Gpu, Machine
from gridkit.toolchain.python import Python
from gridkit.toolchain.releases import Release
from gridkit.toolchain.toolkits import Toolkit
from gridkit.toolchain.torch_build import GET_TORCH

# A file that includes torch's headers takes this much to compile.
_MEMORY_PER_JOB = 3 * 2**30
_OURS = re.compile(r"""-gencode=arch=compute_\w+,code=\w+|-ccbin="[^"]*\"""")


@dataclass(frozen=True)
class TorchPlan:
    jobs: int
    targets: tuple[Target, ...] = ()  # Empty: torch is a CPU build.
    toolkit: Toolkit | None = None
    from_pypi: Release | None = None  # What must be set up first, to get a toolkit.
    notices: tuple[Finding, ...] = ()


def cache_folder(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gridkit")


def plan_for_torch(facts: Facts, python: Python) -> TorchPlan:
    """A pure function of the facts. Raises FindingError where no toolkit can serve."""
    torch = python.torch
    if torch is None:
        message = "has no torch to build against."
        raise FindingError(
            Finding.error(
                Code.NOT_INSTALLED,
                str(python.executable),
                message,
                f"First {GET_TORCH}",
            )
        )
    jobs = facts.jobs(_MEMORY_PER_JOB)
    if torch.cuda is None:
        message = "is a CPU build, so no CUDA extension can be built against it."
        notice = Finding.warning(
            Code.CPU_ONLY_BUILD,
            str(torch),
            message,
            f"Uninstall it and {GET_TORCH}",
        )
        return TorchPlan(jobs, notices=(notice,))
    if too_old := [
        f for f in torch.judge(facts.machine) if facts.machine.gpus and facts.settings.selftest
    ]:
        raise FindingError(*too_old)
    choice = choose(replace(facts, runtime=torch.cuda))
    if choice.problems:
        raise FindingError(*choice.problems)
    notices = (*filter(None, [facts.machine.problem]), *choice.notices)
    return TorchPlan(jobs, tuple(choice.reasons), choice.toolkit, choice.from_pypi, notices)


def _readable_by_torch(plan: TorchPlan, toolkit: Toolkit, python: Python) -> list[Target]:
    """Its builder refuses entries that it does not know, so nvcc is given those directly."""
    builder = torch_archs.read(python.torch_folder)
    readable = [target for target in plan.targets if torch_accepts(target.arch, builder)]
    return readable or [Target(min(a for a in toolkit.archs if torch_accepts(a, builder)))]


def _linkable(folders: Sequence[Path], cache: Path, create: bool) -> Path:
    """NVIDIA's wheels have libcudart.so.13, and the linker looks for libcudart.so."""
    libraries = {
        p.name.partition(".so")[0]: p for f in folders[::-1] for p in sorted(f.glob("lib*.so.*"))
    }
    folder = (
        cache / "links" / hashlib.sha256(repr(sorted(libraries.items())).encode()).hexdigest()[:16]
    )
    for name, library in libraries.items() if create else ():
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / f"{name}.so").is_symlink():
            (folder / f"{name}.so").symlink_to(library)
    return folder


def _extended(env: Mapping[str, str], name: str, added: Sequence[Path]) -> str:
    entries = [*env.get(name, "").split(os.pathsep), *map(str, added)]
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


def variables(
    plan: TorchPlan, facts: Facts, python: Python, env: Mapping[str, str], create: bool = True
) -> dict[str, str]:
    """What to set on top of `env`. Setting them twice changes nothing."""
    settings = {"MAX_JOBS": str(plan.jobs)}
    toolkit = plan.toolkit
    if toolkit is None or toolkit.host is None:
        return settings
    runtime = Path(str(toolkit.cudart)).parent
    wheels = [
        path for site in python.sites for path in sorted(site.glob("nvidia/*")) if path.is_dir()
    ]
    headers = [
        p for p in (runtime.parent / "include", *(w / "include" for w in wheels)) if p.is_dir()
    ]
    links = _linkable([runtime, *(wheel / "lib" for wheel in wheels)], cache_folder(env), create)
    stubs = [folder for folder in [runtime / "stubs"] if folder.is_dir()]
    # torch drops its architecture flags if any other flag, such as a path, contains "arch".
    flags = [*_OURS.sub("", env.get("NVCC_APPEND_FLAGS", "")).split(), *gencode_flags(plan.targets)]
    if toolkit.host != facts.compiler or "CXX" in env or "CC" in env:
        flags.append(f'-ccbin="{toolkit.host.executable}"')
        # torch refuses a CXX that is too new for nvcc, whichever compiler nvcc is given.
        settings |= {"CXX": toolkit.host.executable} if toolkit.host != facts.compiler else {}
    return settings | {
        "CUDA_HOME": toolkit.home,
        "FORCE_CUDA": "1",
        VARIABLE: format_list(_readable_by_torch(plan, toolkit, python)),
        "NVCC_APPEND_FLAGS": " ".join(flags),
        "CPATH": _extended(env, "CPATH", [h for h in headers if h != Path("/usr/include")]),
        "LIBRARY_PATH": _extended(env, "LIBRARY_PATH", [runtime, links, *stubs]),
    }


def planned_machine(plan: TorchPlan, facts: Facts) -> Machine:
    """The GPUs that the result must run on: those found, or else one for each entry."""
    if facts.machine.gpus and facts.settings.selftest:
        return facts.machine
    return Machine(tuple(Gpu("", target.arch.base) for target in plan.targets))


def audit(name: str, code: DeviceCode, plan: TorchPlan, facts: Facts) -> list[Finding]:
    machine = planned_machine(plan, facts)
    judged = (
        f
        for gpu in machine.kinds
        for f in coverage.judge(name, code, gpu, machine, "pip install .")
    )
    return [finding for finding in judged if finding.is_error]
