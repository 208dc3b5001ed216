"""Repair: a setup.py that asks about the GPU is answered for the GPUs that the build is for."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from gridkit.extensions.hook.request import Request
from gridkit.extensions.install.repair import Repair
from gridkit.system.machine import arch

REPAIR = Repair(
    "gpu_questions",
    "setup.py asks torch about this machine's GPU, and gets its answers for the GPUs that the "
    "build is for.",
    ("setup.py",),
)
SIGN = re.compile(r"cuda\.(is_available|device_count|get_device_(capability|properties))\b")


def file_of(frame: FrameType) -> Path:
    # setuptools runs setup.py from a string, so only this variable names it.
    return Path(os.path.abspath(frame.f_globals.get("__file__") or os.devnull))


def _project_being_built() -> Path | None:
    frame = inspect.currentframe()
    while frame is not None:
        if file_of(frame).name == "setup.py":
            return file_of(frame).parent
        frame = frame.f_back
    return None


def _answers(torch: Any, capabilities: list[tuple[int, int]]) -> dict[str, Callable[..., object]]:
    """There is one device for each capability. The first is the oldest, whose code suits all."""

    def capability(device: object = None) -> tuple[int, int]:
        return capabilities[device] if isinstance(device, int) else capabilities[0]

    def name(device: object = None) -> str:
        return "GPU of capability {}.{}".format(*capability(device))

    def properties(device: object = None) -> SimpleNamespace:
        major, minor = capability(device)
        return SimpleNamespace(major=major, minor=minor, name=name(device))

    return {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "current_device": lambda: 0,
        "get_device_capability": capability,
        "get_device_name": name,
        "get_device_properties": properties,
        "get_arch_list": lambda: torch._C._cuda_getArchFlags().split(),
    }


def _has_them_all(cuda: Any, capabilities: list[tuple[int, int]]) -> bool:
    if not cuda.is_available():
        return False
    return set(capabilities) <= set(map(cuda.get_device_capability, range(cuda.device_count())))


def answer_for_the_plan(torch: Any, request: Request) -> None:
    """Only the project's own code is answered so. torch and other packages hear the truth."""
    project = _project_being_built()
    if project is None:
        return
    planned = arch.parse_list(request.arch_list)
    assert planned
    capabilities = sorted({(target.arch.major, target.arch.minor) for target in planned.targets})

    def replacement(real: Callable[..., object], answer: Callable[..., object]) -> Any:
        @functools.wraps(real)
        def ask(*args: object, **options: object) -> object:
            asker = file_of(sys._getframe(1))
            is_the_project = asker.is_relative_to(project) and "site-packages" not in asker.parts
            if not is_the_project or _has_them_all(torch.cuda, capabilities):
                return real(*args, **options)
            request.tell(REPAIR)
            return answer(*args, **options)

        return ask

    for name, answer in _answers(torch, capabilities).items():
        setattr(torch.cuda, name, replacement(getattr(torch.cuda, name), answer))
