"""A pip for an environment that has none, as those of uv and pixi. It is not installed there."""

import shutil
import sys
import sysconfig
from pathlib import Path

from gridkit.base import process
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.system.python import interpreter


def _bundled() -> Path | None:
    """The wheel from which `python -m venv` takes its pip. Debian packages it apart."""
    folders = (
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
        Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled"),
    )
    wheels = (wheel for folder in folders if folder for wheel in Path(folder).glob("pip-*.whl"))
    return next(wheels, None)


def program(scratch: Path) -> list[str]:
    """The words after `python` that start pip."""
    if interpreter.has_pip():
        return ["-m", "pip"]
    if wheel := _bundled():
        return [str(wheel / "pip")]
    message = "this environment has none, and its Python has no ensurepip to lend one."
    if uv := shutil.which("uv"):
        fetch = [uv, "pip", "install", "--python", sys.executable, "--target", str(scratch), "pip"]
        outcome = process.run(fetch, 600)
        if outcome.ok:
            return [str(scratch / "pip/__pip-runner__.py")]
        message += f" uv could not fetch one: {outcome.first_error}"
    fix = "Add pip with the tool that made the environment, such as: uv pip install pip"
    raise FindingError(Finding.error(Code.NOT_INSTALLED, "pip", message, fix))
