"""From the machine and the options to the variables of a build."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.errors import Code, Finding, FindingError
from gridkit.extensions.plan import TorchPlan, plan_for_torch
from gridkit.extensions.variables import variables
from gridkit.toolchain import cache, process, python, releases, toolkits
from gridkit.toolchain.arch import Arch
from gridkit.toolchain.facts import Facts, observe
from gridkit.toolchain.machine import Gpu, Machine
from gridkit.toolchain.python import Python
from gridkit.toolchain.releases import Version


@dataclass(frozen=True)
class Setup:
    python: Python
    facts: Facts
    plan: TorchPlan
    variables: dict[str, str]


def _private_folder(version: Version) -> Path:
    return cache.folder() / f"cuda-{version}"


def _download(version: Version, folder: Path) -> None:
    """Not into the environment, where torch pins other versions of some of these packages."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        requirement, unfinished = releases.pypi_requirement(version), Path(scratch, "cuda")
        pip = [sys.executable, "-m", "pip", "install", "--target", str(unfinished), requirement]
        if not (outcome := process.run(pip, 1800)).ok:
            message = f"it could not be fetched: {outcome.first_error}"
            fix = f"Where there is a network: pip install --target {folder} '{requirement}'"
            raise FindingError(Finding.error(Code.HOST_TOOLCHAIN, f"CUDA {version}", message, fix))
        shutil.rmtree(folder, ignore_errors=True)
        unfinished.rename(folder)


def _with_private_toolkit(facts: Facts, folder: Path) -> Facts:
    homes = [str(nvcc.parents[1]) for nvcc in folder.glob("nvidia/cu*/bin/nvcc")]
    found = (
        toolkits.discover({**os.environ, "CUDA_HOME": h}, facts.host_compilers)[0] for h in homes
    )
    return replace(facts, toolkits=(*facts.toolkits, *filter(None, found)))


def prepare(gpus: Sequence[Arch], say: Callable[[str], object], dry_run: bool = False) -> Setup:
    """With `gpus`, for another machine. A dry run fetches and writes nothing."""
    environment = python.examine()
    # What is said for another machine takes the place of a list in the environment.
    ignored = {"TORCH_CUDA_ARCH_LIST": ""} if gpus else {}
    facts = observe({**os.environ, **ignored, "GRIDKIT_CUDA": "1"})
    if gpus:
        facts = replace(facts, machine=Machine(tuple(Gpu("", capability) for capability in gpus)))
    plan = plan_for_torch(facts, environment)
    if plan.from_pypi:
        folder = _private_folder(plan.from_pypi.version)
        if not folder.exists() and not dry_run:
            say(f"Fetching CUDA {plan.from_pypi.version} from PyPI into {folder}")
            _download(plan.from_pypi.version, folder)
        if folder.exists():
            facts = _with_private_toolkit(facts, folder)
            plan = plan_for_torch(facts, environment)
            if plan.toolkit is None:
                message, fix = (
                    "this toolkit does not work.",
                    "Delete the folder, to fetch it again.",
                )
                raise FindingError(Finding.error(Code.HOST_TOOLCHAIN, str(folder), message, fix))
    settings = variables(plan, facts, environment, os.environ, create=not dry_run)
    return Setup(environment, facts, plan, settings)
