"""Checks that work on anyone's operator, and tracers that find a fault in a whole program."""

from gridkit.testing._check_op import assert_op, check_op
from gridkit.testing._cross_check import CrossCheckError, cross_check
from gridkit.testing._dtypes import DtypeError, trace_dtypes
from gridkit.testing._report import Report, Result

__all__ = [
    "CrossCheckError",
    "DtypeError",
    "Report",
    "Result",
    "assert_op",
    "check_op",
    "cross_check",
    "trace_dtypes",
]
