"""MkDocs hooks: the pages of the repository's root, and the reference of the commands."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
FROM_ROOT = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
    "LICENSE": "licence.md",
}


def on_files(files: Any, config: Any) -> Any:
    for source, page in FROM_ROOT.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        if not source.endswith(".md"):
            text = f"# Licence\n\n```text\n{text}```\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written to work in the repository, where those pages are outside docs/."""
    for source, page in FROM_ROOT.items():
        markdown = re.sub(rf"\]\((?:\.\./)?{re.escape(source)}", f"]({page}", markdown)
    marker = "<!-- commands -->"
    if marker in markdown:
        markdown = markdown.replace(marker, "\n".join(map(_section, _parsers())))
    return markdown


def _parsers() -> Iterator[argparse.ArgumentParser]:
    """Those of this checkout. They load neither torch nor a binary."""
    with mock.patch.object(sys, "path", [str(ROOT), *sys.path]):
        from gridkit import cli
        from gridkit.compat import __main__ as compat

    for action in cli._parser()._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from action.choices.values()
    yield compat._parser()


def _section(parser: argparse.ArgumentParser) -> str:
    parser.color = False  # Python 3.14 colours the usage on a terminal.
    lines = [f"## `{parser.prog}`", "", parser.description or "", ""]
    lines += ["```text", parser.format_usage().rstrip(), "```", ""]
    lines += ["| Argument | Meaning |", "|---|---|"]
    formatter = parser._get_formatter()
    for action in parser._actions:
        if action.help not in (None, argparse.SUPPRESS) and action.dest != "help":
            name = formatter._format_action_invocation(action)
            meaning = formatter._expand_help(action).replace("|", r"\|")
            lines.append(f"| `{name}` | {meaning[0].upper()}{meaning[1:]} |")
    if parser.epilog:
        lines += ["", "```text", parser.epilog, "```"]
    return "\n".join([*lines, ""])
