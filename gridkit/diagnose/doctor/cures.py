"""The command that builds a binary again, which depends on how it was installed."""

import shlex

from gridkit.diagnose.doctor.observe import Observed
from gridkit.diagnose.doctor.search import Candidate
from gridkit.toolchain import builds, commands


def rebuild_command(source: Candidate, seen: Observed) -> str:
    """It names the GPUs and finds a toolkit, except for a just-in-time build."""
    gpus, python = seen.machine.gpus, seen.python.executable
    if source.is_gridkits:
        return builds.command(gpus, python)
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
