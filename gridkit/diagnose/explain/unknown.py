"""What counts as a log's first error, where no rule knows the cause."""

from gridkit.diagnose.explain.rule import Rule
from gridkit.diagnose.explain.rules.common import ERROR_AT_LINE

# pip, setuptools and ninja only repeat that something below them failed, and often do so first.
_REPEATS = {
    "subprocess-exited-with-error": "error: subprocess-exited-with-error",
    "metadata-generation-failed": "error: metadata-generation-failed",
    "legacy-install-failure": "error: legacy-install-failure",
    "Command errored out": "ERROR: Command errored out with exit status 1:",
    "command '.*' failed": "error: command 'gcc' failed with exit status 1",
    "Failed (?:building wheel|to build)": "ERROR: Failed building wheel for ops",
    "Could not build wheels": "ERROR: Could not build wheels for ops",
    "returned non-zero exit": "CalledProcessError: Command 'make' returned non-zero exit status 1.",
    "Error compiling objects": "RuntimeError: Error compiling objects for extension",
    "Error building extension": "RuntimeError: Error building extension 'ops'",
    "ld returned 1": "collect2: error: ld returned 1 exit status",
    "ninja: build stopped": "ninja: build stopped: subcommand failed.",
}
_OWN_TEXT = rf"(?!.*(?:{'|'.join(_REPEATS)}))\S"

REAL = Rule(
    [
        rf"\wError: {_OWN_TEXT}",
        rf"Exception: {_OWN_TEXT}",
        rf"^(?:\S+: )?(?:fatal )?error(?: \w+\d)? : {_OWN_TEXT}",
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
REPEATED = Rule(list(_REPEATS), causes=[], examples=list(_REPEATS.values()))
