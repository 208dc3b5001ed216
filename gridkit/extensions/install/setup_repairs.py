"""Foresees, from the text of a setup.py, the repairs that the hook will make as it runs."""

import re
from pathlib import Path

from gridkit.extensions.hook import architectures, gpu_questions, standard
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.plan import Setup

_COMMENT_LINE = re.compile(r"^\s*#.*", re.MULTILINE)


def foresee(project: Path, setup: Setup) -> list[Repair]:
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
