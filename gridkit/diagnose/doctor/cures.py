"""The commands that build or install a binary again, which depend on how it was installed."""

import os
import shlex

from packaging.utils import canonicalize_name

from gridkit.build import store
from gridkit.diagnose.doctor import modules, platforms
from gridkit.diagnose.doctor.observe import Observed
from gridkit.diagnose.doctor.search import Candidate
from gridkit.system.python import commands
from gridkit.system.python.installed import Package


def rebuild_command(source: Candidate, seen: Observed) -> str:
    """It names the GPUs and finds a toolkit, except for a just-in-time build."""
    gpus, python = seen.machine.gpus, seen.python.executable
    if source.is_gridkits:
        return store.command(gpus, python)
    if source.is_jit_build:
        return f"python <your program>, after: rm -r {shlex.quote(str(source.path.parent))}"
    made = seen.provenance.get(source)
    if made and made.has_record:
        return commands.gridkit(f"rebuild {shlex.quote(made.name)}", gpus, python)
    if made and made.source and made.is_editable:
        command = commands.editable_install(made.source, gpus, python)
        return f"delete its build folder, and run: {command}"
    target = shlex.quote(made.source) if made and made.source else commands.UNKNOWN_SOURCE
    return commands.gridkit(f"install {target}", gpus, python)


def build_command(package: Package | None, seen: Observed) -> str:
    """Builds an installed package from its sources."""
    gpus, python = seen.machine.gpus, seen.python.executable
    source = package.pips_source if package else None
    if source and os.path.isabs(source) and not os.path.exists(source):
        source = None
    if package and package.has_record:
        return commands.gridkit(f"rebuild {shlex.quote(package.name)}", gpus, python)
    if package and source and package.is_editable:
        return commands.editable_install(source, gpus, python)
    if package and package.is_from_an_index:
        target = shlex.quote(f"{package.name}=={package.version.partition('+')[0]}")
        command = commands.gridkit(f"install {target}", gpus, python)
        return f"{command} -- --no-binary {shlex.quote(package.name)}"
    target = shlex.quote(source) if source else commands.UNKNOWN_SOURCE
    return commands.gridkit(f"install {target}", gpus, python)


def reinstall_command(package: Package | None, seen: Observed) -> str:
    """Takes a published wheel again, if the package came as one. If not, it builds."""
    if package is None or package.has_record:
        return build_command(package, seen)
    again = ["install", "--force-reinstall", "--no-deps"]
    wheel = package.pips_wheel
    is_there = wheel and (not os.path.isabs(wheel) or os.path.exists(wheel))
    if wheel and is_there and not platforms.of_wheel(os.path.basename(wheel), seen.python):
        return commands.pip(seen.python, *again, wheel)
    if package.is_from_an_index and not package.was_built_locally:
        return commands.pip(seen.python, *again, f"{package.name}=={package.version}")
    return build_command(package, seen)


def replace_command(source: Candidate, seen: Observed) -> str:
    """Puts a binary for this Python and system in the place of one for another."""
    if source.is_jit_build or source.archive:
        return rebuild_command(source, seen)
    package = seen.packages.get(canonicalize_name(source.package or ""))
    project = modules.project_of(source.path)
    if project and not (package and package.pips_source):
        return commands.editable_install(str(project), seen.machine.gpus, seen.python.executable)
    return reinstall_command(package, seen)
