"""From the machine and the options to the variables of a build."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gridkit.base import cache
from gridkit.extensions.plan import Setup, plan_for_torch
from gridkit.extensions.repairs.environment import variables_for_any_project
from gridkit.extensions.variables import variables
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.python import interpreter
from gridkit.toolchain import fetching
from gridkit.toolchain.facts import Facts, observe


def _place_to_work(say: Callable[[str], object]) -> Path:
    """The cache, unless it is read-only or full. What it holds can be used all the same."""
    for kind in ("logs", "objects", "links"):
        if error := cache.obstacle(cache.folder() / kind):
            folder = Path(tempfile.mkdtemp(prefix="gridkit-"))
            say(
                f"The cache cannot be written ({error.strerror}: {error.filename}), so this "
                f"install works in {folder}. XDG_CACHE_HOME names another cache."
            )
            return folder
    return cache.folder()


def equipped(facts: Facts, say: Callable[[str], object], dry_run: bool = False) -> Setup:
    """For this environment's torch, with a toolkit that goes with it, and a compiler."""
    python = interpreter.examine()
    plan_for_torch(facts, python)  # What cannot work is refused before any download.
    runtime = python.torch.cuda if python.torch else None
    settings = replace(facts.settings, cuda=runtime is not None)
    facts = replace(facts, settings=settings, runtime=runtime)
    return plan_for_torch(fetching.equip(facts, say, dry_run=dry_run), python)


def prepare(
    gpus: Sequence[Arch],
    say: Callable[[str], object],
    dry_run: bool = False,
    is_install: bool = False,
) -> Setup:
    """With `gpus`, for another machine. A dry run fetches and writes nothing.

    Only an install can do without the cache: exports name files that must last.
    """
    work = _place_to_work(say) if is_install and not dry_run else cache.folder()
    # What is said for another machine takes the place of a list in the environment.
    ignored = {"TORCH_CUDA_ARCH_LIST": ""} if gpus else {}
    facts = observe({**os.environ, **ignored, "GRIDKIT_CUDA": "1"})
    if gpus:
        facts = replace(facts, machine=Machine(tuple(Gpu("", capability) for capability in gpus)))
    setup = equipped(facts, say, dry_run)
    return replace(setup, work=work, variables=variables(setup, os.environ, not dry_run, work))


def exports(setup: Setup, repair: bool) -> dict[str, str]:
    """For `gridkit env`. The hook limits the jobs, and makes the repairs that need no edit."""
    env, request = {**os.environ, **setup.variables}, setup.request(repair)
    repairs = variables_for_any_project(setup, env, create=True) if repair else {}
    if repair:
        # Under setuptools torch's headers come before CPATH, so the hook puts ours in front.
        request = replace(request, overlay=repairs["CPATH"].rpartition(os.pathsep)[2])
    return setup.variables | repairs | request.variables(env)
