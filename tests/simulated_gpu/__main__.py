"""Builds its parts, and becomes the command: python -m tests.simulated_gpu FOLDER COMMAND..."""

import contextlib
import json
import os
import signal
import sys

from tests.emulator import building as emulator
from tests.simulated_gpu import building

NAME = "SIMULATED, not hardware"
WARNING = "SIMULATED GPUs: nothing below runs on hardware, and its times say nothing of a GPU."


def _in_front(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def variables():
    built = building.build()
    capability = os.environ.get("GRIDKIT_EMULATOR_ARCH") or "80"
    parts = {"backend": built, "torch": building.torch_folder()}
    with contextlib.redirect_stdout(sys.stderr):  # Standard output belongs to the command.
        parts["emulator"] = emulator.build("plain")[0]
    return {
        "GRIDKIT_SIMULATED_GPU": "1",
        "GRIDKIT_SIMULATED_PARTS": json.dumps(parts, default=str),
        "PYTHONPATH": _in_front("PYTHONPATH", building.HERE / "site"),
        "LD_LIBRARY_PATH": _in_front("LD_LIBRARY_PATH", built / "whole"),
        "FAKE_COUNT": "2",
        "FAKE_GPU_0": capability,
        "FAKE_GPU_1": capability,
        "FAKE_CUDA": "13090",
        "FAKE_NAME": NAME,
    }


def main(folder, *command):
    env = os.environ | variables()
    print(WARNING, file=sys.stderr, flush=True)
    os.chdir(folder)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a command would too.
    try:
        os.execvpe(command[0], command, env | {"PWD": folder})
    except OSError as error:
        print(f"Expected a command, but {command[0]!r} cannot run: {error}", file=sys.stderr)
        sys.exit(127)


main(*sys.argv[1:])
