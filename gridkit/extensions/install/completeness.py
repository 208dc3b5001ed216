"""Whether a build that succeeded has left out the project's CUDA code."""

import re
from dataclasses import replace
from pathlib import Path

from gridkit.base.findings import Code, Finding, Severity
from gridkit.diagnose.doctor.report import Diagnosis
from gridkit.extensions.install import sources, wheels
from gridkit.extensions.install.building import Built
from gridkit.extensions.plan import Setup


def _cuda_files(project: Path) -> set[str]:
    """Not those of other projects that lie in its folder."""
    files = list(sources.files(project))
    others = {path.parent for path in files if path.name == "setup.py"} - {project}
    return {p.name for p in files if p.suffix == ".cu" and others.isdisjoint(p.parents)}


def left_out(built: Built, report: Diagnosis, setup: Setup) -> list[Finding]:
    assert built.wheel
    if built.copy is None or any(item.cubins or item.ptx for item in report.extensions):
        return []
    cuda_files, names = _cuda_files(built.copy), wheels.names(built.wheel)
    # A package that compiles at first use ships them as data.
    are_shipped = cuda_files <= {Path(name).name for name in names}
    sign = "CUDAExtension" if are_shipped else r"CUDA|\.cu\b|nvcc"
    if not cuda_files or not re.search(sign, built.build_script):
        return []
    fix = "Its setup.py may look for a GPU, or wait for a setting of its own."
    if built.untried_switches:
        fix = f"Its setup.py reads {', '.join(built.untried_switches)}. One may turn them on."
    # Some packages are Python alone unless a switch asks for more. Their imports are checked.
    is_python_alone = not any(name.endswith(".so") for name in names)
    has_python = any(name.endswith(".py") for name in names)
    if is_python_alone and has_python and (are_shipped or built.untried_switches):
        message = "the project has .cu files, and its build compiled none of them."
        return [Finding.warning(Code.CPU_ONLY_BUILD, built.wheel.name, message, fix)]
    if setup.targets:
        message = "the project has .cu files, but its build left them all out."
        return [Finding.error(Code.CPU_ONLY_BUILD, built.wheel.name, message, fix)]
    notices = setup.notices if setup.facts.machine.gpus else ()
    return [replace(notice, severity=Severity.ERROR) for notice in notices]
