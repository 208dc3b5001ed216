"""The self-test that ends an install. gridkit.build.verify runs it as a child process.

It uses no torch, which pip installs only after it has built this wheel.
"""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from gridkit.errors import FindingError
from gridkit.native import binaries
from gridkit.selftest.checks import CPU
from gridkit.selftest.kernels import check_binary
from gridkit.selftest.report import Report
from gridkit.toolchain.machine import Machine


def run(machine: Machine, announce: Callable[[str], object] = str) -> Report:
    report = Report(machine)
    try:
        report.build = binaries.record()
        gpus = report.usable_gpus()
        for name in binaries.instruction_sets():
            report.checks += check_binary(binaries.load(name), 0, f"{CPU} ({name})", announce)
        for gpu in gpus:
            report.checks += check_binary(binaries.load("cuda"), gpu.index or 0, str(gpu), announce)
    except FindingError as error:
        report.problems += error.findings
    return report


def main(exchange: Path) -> None:
    report = run(pickle.loads((exchange / "driver").read_bytes()), (exchange / "step").write_text)
    verdict = {"cuda": report.cuda, "message": report.message}
    (exchange / "result").write_bytes(pickle.dumps((verdict, report.errors)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
