"""From the machine and the options to the variables of a build."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base import cache
from gridkit.extensions.hook.request import Request
from gridkit.extensions.plan import TorchPlan, plan_for_torch
from gridkit.extensions.variables import variables
from gridkit.system.machine.arch import Arch, format_list
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.python import interpreter
from gridkit.system.python.interpreter import Python
from gridkit.toolchain import fetching
from gridkit.toolchain.facts import Facts, observe


@dataclass(frozen=True)
class Setup:
    python: Python
    facts: Facts
    plan: TorchPlan
    variables: dict[str, str]
    work: Path = field(default_factory=cache.folder)  # For logs, objects and links.

    def request(self, repair: bool) -> Request:
        buildable = format_list(sorted(self.plan.toolkit.archs)) if self.plan.toolkit else ""
        targets = format_list(self.plan.targets)
        return Request(targets, repair, buildable=buildable, jobs=self.plan.jobs)


def place_to_work(say: Callable[[str], object]) -> Path:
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


def equipped(
    facts: Facts, environment: Python, say: Callable[[str], object], dry_run: bool = False
) -> Facts:
    """With a toolkit that goes with this torch, and a compiler."""
    plan_for_torch(facts, environment)  # What cannot work is refused before any download.
    runtime = environment.torch.cuda if environment.torch else None
    settings = replace(facts.settings, cuda=runtime is not None)
    return fetching.equip(replace(facts, settings=settings, runtime=runtime), say, dry_run=dry_run)


def prepare(
    gpus: Sequence[Arch],
    say: Callable[[str], object],
    dry_run: bool = False,
    work: Path | None = None,
) -> Setup:
    """With `gpus`, for another machine. A dry run fetches and writes nothing."""
    environment = interpreter.examine()
    # What is said for another machine takes the place of a list in the environment.
    ignored = {"TORCH_CUDA_ARCH_LIST": ""} if gpus else {}
    facts = observe({**os.environ, **ignored, "GRIDKIT_CUDA": "1"})
    if gpus:
        facts = replace(facts, machine=Machine(tuple(Gpu("", capability) for capability in gpus)))
    facts = equipped(facts, environment, say, dry_run)
    plan = plan_for_torch(facts, environment)
    work = work or cache.folder()
    settings = variables(plan, facts, environment, os.environ, not dry_run, work)
    return Setup(environment, facts, plan, settings, work)
