"""Python imports this at start-up, so child processes and torchrun's ranks get the devices too."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_next_one():
    """This file hides any other of its name that comes later on the path."""
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "simulated_gpu" not in sys.modules:
    import simulated_gpu.imports

    if os.environ.get("GRIDKIT_SIMULATED_GPU"):
        simulated_gpu.imports.watch()
    _run_the_next_one()
