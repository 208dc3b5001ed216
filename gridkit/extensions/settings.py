"""From the machine and the options to the variables of a build."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gridkit.extensions.plan import TorchPlan, plan_for_torch
from gridkit.extensions.variables import variables
from gridkit.toolchain import fetching, python
from gridkit.toolchain.arch import Arch
from gridkit.toolchain.facts import Facts, observe
from gridkit.toolchain.machine import Gpu, Machine
from gridkit.toolchain.python import Python


@dataclass(frozen=True)
class Setup:
    python: Python
    facts: Facts
    plan: TorchPlan
    variables: dict[str, str]


def equipped(
    facts: Facts, environment: Python, say: Callable[[str], object], dry_run: bool = False
) -> Facts:
    """With a toolkit that goes with this torch, and a compiler."""
    plan_for_torch(facts, environment)  # What cannot work is refused before any download.
    runtime = environment.torch.cuda if environment.torch else None
    settings = replace(facts.settings, cuda=runtime is not None)
    return fetching.equip(replace(facts, settings=settings, runtime=runtime), say, dry_run=dry_run)


def prepare(gpus: Sequence[Arch], say: Callable[[str], object], dry_run: bool = False) -> Setup:
    """With `gpus`, for another machine. A dry run fetches and writes nothing."""
    environment = python.examine()
    # What is said for another machine takes the place of a list in the environment.
    ignored = {"TORCH_CUDA_ARCH_LIST": ""} if gpus else {}
    facts = observe({**os.environ, **ignored, "GRIDKIT_CUDA": "1"})
    if gpus:
        facts = replace(facts, machine=Machine(tuple(Gpu("", capability) for capability in gpus)))
    facts = equipped(facts, environment, say, dry_run)
    plan = plan_for_torch(facts, environment)
    settings = variables(plan, facts, environment, os.environ, create=not dry_run)
    return Setup(environment, facts, plan, settings)
