"""Warns, while pip builds gridkit, of a torch that will not run on this machine's GPUs.

gridkit's kernels need no torch, so nothing here stops the build.
"""

import os
from collections.abc import Mapping
from dataclasses import replace

from gridkit.base.findings import Code, Finding, Severity, UsageError
from gridkit.system.machine.gpus import Machine
from gridkit.system.python import interpreter, torch_fit, torch_wheels
from gridkit.system.python.interpreter import Python

_CUDA_OF_PYPI_TORCH = 13


def _default_torch(user: Python, machine: Machine) -> list[Finding]:
    """pip goes on to install the newest torch from PyPI, whatever the GPU and the driver."""
    wheels = torch_wheels.published(user.version, user.processor)
    like_it = [wheel for wheel in wheels if wheel.cuda.major >= _CUDA_OF_PYPI_TORCH]
    if not like_it or any(wheel.runs_on(machine) for wheel in like_it):
        return []
    message = (
        f"is not installed yet, and the one on PyPI is for CUDA {_CUDA_OF_PYPI_TORCH}, which "
        f"cannot run on {', '.join(map(str, machine.kinds))} with the {machine.driver_name}."
    )
    return [Finding.warning(Code.NOT_INSTALLED, "torch", message, torch_fit.fix(user, machine))]


def torch_warnings(machine: Machine, env: Mapping[str, str] = os.environ) -> list[Finding]:
    if not machine.gpus:
        return []
    machine = torch_fit.in_use(machine)
    # pip builds with the user's interpreter, and hides its packages with these two variables.
    is_isolated = "pip-build-env-" in env.get("PYTHONPATH", "")
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if is_isolated else ()
    try:
        user = interpreter.examine(env={name: env[name] for name in env if name not in hiding})
    except UsageError:
        return []
    if user.torch is None:
        # Other installers build in an environment of their own, which tells nothing of the user's.
        return _default_torch(user, machine) if is_isolated else []
    errors = [finding for finding in torch_fit.judge(user, machine) if finding.is_error]
    return [replace(error, severity=Severity.WARNING) for error in errors]
