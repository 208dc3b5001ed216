"""Runs the install-time self-test in a child process, where a hang or a crash can be reported."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

from gridkit.errors import Code, Finding, FindingError
from gridkit.toolchain import process
from gridkit.toolchain.facts import Facts


def verify(package: Path, facts: Facts) -> dict[str, str]:
    """Returns the verdict for the record, or raises FindingError."""
    sources = Path(__file__).parents[2]
    search = [str(package.parent), str(sources), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory(prefix="gridkit-") as name:
        exchange = Path(name)
        (exchange / "driver").write_bytes(pickle.dumps(facts.machine))
        (exchange / "step").write_text("starting")
        outcome = process.run(
            [sys.executable, "-m", "gridkit.selftest.without_torch", name],
            facts.settings.selftest_seconds,
            os.environ | {"PYTHONPATH": os.pathsep.join(search)},
        )
        if not (exchange / "result").exists():
            message = f"the self-test {outcome.ending}."
            step = (exchange / "step").read_text()
            fix = "Check the GPU and its driver with nvidia-smi."
            if " on CPU " in step:
                fix = "No GPU took part. Build with another compiler (set CXX), and report this."
            if outcome.status is None:
                fix += " If it is only slow, raise GRIDKIT_SELFTEST_TIMEOUT."
            elif outcome.output.strip():
                message += f" Its last words: {outcome.output.strip().splitlines()[-1][:300]}"
            raise FindingError(Finding.error(Code.LAUNCH_FAILED, step, message, fix))
        verdict, errors = pickle.loads((exchange / "result").read_bytes())
    if errors:
        raise FindingError(*errors)
    return dict(verdict)
