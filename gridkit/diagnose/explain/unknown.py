"""What counts as a log's first error, where no rule knows the cause."""

from gridkit.diagnose.explain.rule import Rule
from gridkit.diagnose.explain.rules.common import ERROR_AT_LINE

# pip, setuptools and ninja only repeat that something below them failed, and often do so first.
_REPEATS = (
    r"subprocess-exited-with-error|metadata-generation-failed|legacy-install-failure"
    r"|Command errored out|command '.*' failed|Failed (?:building wheel|to build)|Could not build "
    r"wheels"
    r"|returned non-zero exit|Error (?:compiling objects|building extension)|ld returned 1"
)
_ERRORS = [
    r"^(?!.*(?:{repeats})).*\wError: \S",
    r"^(?!.*(?:{repeats})).*Exception: \S",
    r"^(?!.*(?:{repeats}))(?:\S+ :? )?(?:fatal )?error(?: \w+\d)? : \S",
]

REAL = Rule(
    [
        *(pattern.format(repeats=_REPEATS) for pattern in _ERRORS),
        ERROR_AT_LINE,
        r"^(?:nvcc|ptxas|nvlink) fatal",
        r"^CMake Error",
        r"Segmentation fault",
        r"core dumped",
    ],
    causes=[],
    examples=[
        "error: subprocess-exited-with-error\nValueError: bad marshal data",
        "Exception: no configuration",
        "ERROR: No matching distribution found for ops",
        "ops.pyx:3:1: error: unknown type",
        "nvcc fatal   : Don't know what to do with 'ops'",
        "CMake Error at CMakeLists.txt:3 (find_package):",
        "Segmentation fault",
        "Aborted (core dumped)",
    ],
)
REPEATED = Rule(
    [rf"(?=.*(?:{_REPEATS}))error", r"ninja: build stopped"],
    causes=[],
    examples=["ERROR: Failed building wheel for ops", "ninja: build stopped: subcommand failed."],
)
