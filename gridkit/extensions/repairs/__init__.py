"""Repairs of C++ and CUDA sources that were written for an older torch, CUDA or compiler."""

from gridkit.extensions.repairs.environment import variables_for_any_project
from gridkit.extensions.repairs.repairing import SourceRepairs

__all__ = ["SourceRepairs", "variables_for_any_project"]
