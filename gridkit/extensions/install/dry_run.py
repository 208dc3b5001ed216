"""The repairs that can be known without running anything. That takes a local folder."""

import re
import tempfile
from pathlib import Path

from gridkit.extensions.hook import architectures, gpu_questions, standard
from gridkit.extensions.install import requirements, sources
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.plan import Setup
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.repairing import SourceRepairs

_COMMENT_LINE = re.compile(r"^\s*#.*", re.MULTILINE)


def foresee(order: Order, setup: Setup) -> list[Repair]:
    project = sources.local_project(order.target)
    if project is None or not order.repair:
        return []
    missing = requirements.declared(project)
    with tempfile.TemporaryDirectory(prefix="gridkit-") as name:
        copy, overlay = sources.private_copy(project, Path(name, "sources")), Path(name, "overlay")
        overlay.mkdir()
        of_sources = SourceRepairs(copy, overlay, Installed.of(setup)).before_compiling()
    fetched = [requirements.repair(missing)] if missing else []
    return [*fetched, *_of_the_hook(project, setup), *of_sources]


def _of_the_hook(project: Path, setup: Setup) -> list[Repair]:
    """From the text of the setup.py."""
    script = project / "setup.py"
    if not script.is_file():
        return []
    text = _COMMENT_LINE.sub("", script.read_text(errors="replace"))
    planned = {target.arch.base for target in setup.targets}
    in_sight = {gpu.capability for gpu in setup.facts.machine.visible if gpu.name}
    repairs: list[Repair | None] = []
    if not planned <= in_sight and gpu_questions.SIGN.search(text):
        repairs.append(gpu_questions.REPAIR)
    if setup.python.torch_folder:
        repairs.append(standard.needed_by(text, setup.python.torch_folder))
    if planned and architectures.SIGN.search(text):
        repairs.append(architectures.REPAIR)
    return list(filter(None, repairs))
