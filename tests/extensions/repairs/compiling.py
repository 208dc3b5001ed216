"""The real g++ and nvcc, against the headers of the torch that GRIDKIT_TEST_PYTHON names."""

import functools
import os
import subprocess
import sys
from dataclasses import replace

import torch

from gridkit.extensions.plan import plan_for_torch
from gridkit.extensions.variables import variables
from gridkit.system.machine.arch import parse_list
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.python import interpreter
from gridkit.toolchain.facts import observe
from tests.support.helpers import MissingTool, real_toolkit


@functools.cache
def real_setup():
    real_toolkit()
    program = os.environ.get("GRIDKIT_TEST_PYTHON") or (torch.version.cuda and sys.executable)
    if not program:
        raise MissingTool("no CUDA build of torch")
    environment = interpreter.examine(program)
    gpu = Gpu("", parse_list("8.6").targets[0].arch)
    facts = replace(observe({**os.environ, "GRIDKIT_CUDA": "1"}), machine=Machine((gpu,)))
    setup = plan_for_torch(facts, environment)
    return replace(setup, variables=variables(setup, os.environ, create=False))


def complaints(unit, *flags, **added):
    """The compiler's output if it rejects the file, and otherwise nothing."""
    setup = real_setup()
    if unit.suffix == ".cu":
        command = [setup.toolkit.nvcc, "--cuda", "-o", unit.with_suffix(".ii")]
    else:
        command = [setup.facts.compiler.executable, "-fsyntax-only"]
    headers = setup.python.torch_folder / "include"
    system = ["-isystem", headers, "-isystem", headers / "torch/csrc/api/include"]
    result = subprocess.run(
        [*command, "-std=c++20", "-w", *flags, *system, unit],
        env=os.environ | setup.variables | added,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return result.stdout if result.returncode else ""
