"""Says why a compiled module is missing, and how to get it."""

import os
import re
import shlex
from pathlib import Path

from gridkit.base.findings import Code, Finding, Severity
from gridkit.diagnose.doctor import cures, platforms
from gridkit.diagnose.doctor.absent import Absence, Why
from gridkit.diagnose.doctor.faults import listed
from gridkit.diagnose.doctor.observe import Observed
from gridkit.system.python import commands

# apex builds nothing unless it is told to, and the package of that name on PyPI is unrelated.
_APEX = "git+https://github.com/NVIDIA/apex"
_APEX_SETTINGS = "APEX_CPP_EXT=1 APEX_CUDA_EXT=1"
_APEX_MODULES = frozenset(
    {
        "amp_C",
        "apex_C",
        "fused_dense_cuda",
        "fused_layer_norm_cuda",
        "fused_weight_gradient_mlp_cuda",
        "mlp_cuda",
        "scaled_masked_softmax_cuda",
        "scaled_softmax_cuda",
        "scaled_upper_triang_masked_softmax_cuda",
    }
)


def _build_command(absence: Absence, seen: Observed) -> str:
    gpus, python, package = seen.machine.gpus, seen.python.executable, absence.package
    if absence.project and absence.in_place:
        return commands.editable_install(str(absence.project), gpus, python)
    if absence.project and not (package and package.has_record):
        return commands.gridkit(f"install {shlex.quote(str(absence.project))}", gpus, python)
    if package and package.name == "mmcv-lite":  # It is mmcv without the compiled half.
        remove = commands.pip(seen.python, "uninstall", package.name)
        target = shlex.quote(f"mmcv=={package.version}")
        return f"{remove} && {commands.gridkit(f'install {target}', gpus, python)}"
    return cures.build_command(package, seen)


def _build(absence: Absence, seen: Observed) -> str:
    own_setting = re.search(r"\bAPEX_\w+", absence.condition)  # Each optional part has one.
    if own_setting and absence.names[0] not in _APEX_MODULES:
        settings = f"{_APEX_SETTINGS} {own_setting[0]}=1"
        return f"Build it: export {settings} && {_build_command(absence, seen)}"
    if not _APEX_MODULES.intersection(absence.names):
        return f"Build it: {_build_command(absence, seen)}"
    if absence.project or absence.package:
        return f"Build it: export {_APEX_SETTINGS} && {_build_command(absence, seen)}"
    install = commands.gridkit(f"install {_APEX}", seen.machine.gpus, seen.python.executable)
    return f"It is part of NVIDIA's apex. Build that: {_APEX_SETTINGS} {install}"


def _way_around(place: Path, seen: Observed) -> str:
    entries = seen.env.get("PYTHONPATH", "").split(os.pathsep)
    kept = [entry for entry in entries if entry and Path(entry).resolve() != place.parent.resolve()]
    if len(kept) < len(list(filter(None, entries))):
        setting = f"export PYTHONPATH={shlex.quote(os.pathsep.join(kept))}"
        return f"Take it off the path, and run from another folder: {setting}"
    if place.parent in seen.python.sites:
        return f"Move it away: mv {shlex.quote(str(place))} {shlex.quote(f'{place}.hidden')}"
    outside = (folder for folder in place.parents if not os.path.exists(folder / place.name))
    return f"Run Python from another folder: cd {shlex.quote(str(next(outside, '/')))}"


def _not_built(absence: Absence) -> str:
    clue, names = absence.clue, listed(absence.names)
    if clue is None:
        return f"has C++ or CUDA sources, but {names} was never built."
    if clue.name == "setup.py":
        return f"{clue} builds {names or 'an extension'}, which was never built here."
    if absence.severity is Severity.ERROR:
        return f"{clue} imports {names}, which was never built here."
    return f"was installed without building {names}. {clue} may do without it."


def judge_absence(absence: Absence, seen: Observed) -> Finding:
    names, fix = listed(absence.names), _build(absence, seen)
    if absence.why is Why.HIDDEN and absence.place:
        message = f"Python finds {absence.place} first, which hides the built {absence.clue}."
        fix = _way_around(absence.place, seen)
    elif absence.why is Why.DELETED:
        message = f"{absence.clue} lists the binary of {names}, which is no longer there."
        for other in absence.beside:
            if misfit := platforms.of_file_name(other.name, seen.python):
                message += f" {other} is there, but it {misfit}"
        fix = f"Install it again: {cures.reinstall_command(absence.package, seen)}"
    elif absence.why is Why.LEFT_IN_BUILD:
        module = names or "its extension"
        message = f"{module} is not where Python looks: the build left it at {absence.place}."
    elif absence.why is Why.NO_TRACE:
        message = f"{seen.python.executable} has no such module: it was never built, or not here."
        if absence.subject not in _APEX_MODULES:
            fix = (
                "Run this again in the checkout of the project that imports it, to find the "
                "setup.py that builds it. For another environment, give --python."
            )
    else:
        message = _not_built(absence)
        if absence.condition:
            message += f" setup.py builds it only if: {absence.condition}"
    return Finding(Code.EXTENSION_MISSING, absence.severity, absence.subject, message, fix)
