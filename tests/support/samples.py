"""Keeps the output that the manual shows true.

A sample is a fenced block that follows a comment `<!-- sample: NAME -->` in a page of docs/.
In it, `...` within a line stands for any text on that line, and `...` on a line of its own
stands for any number of lines. Everything else must be the real output, from first line to last.
"""

import re
import textwrap
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
README = DOCS.parent / "README.md"
GAP = "..."


def read_sample(page: str | Path, name: str) -> str:
    """The sample called `name` in `page`, which is a path relative to docs/."""
    comment = re.escape(f"<!-- sample: {name} -->")
    block = r"\s*```[^\n]*\n(.*?)^ *```"
    found = re.findall(comment + block, (DOCS / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert len(found) == 1, f"expected one sample called {name} in {page}, found {len(found)}"
    return textwrap.dedent(found[0])


def matches(sample: str, output: str) -> bool:
    """Whether `output` is what `sample` shows. Spaces at the ends of lines do not count."""
    pattern = ""
    for line in _lines(sample):
        if line.strip() == GAP:
            pattern += r"(?:.*\n)*?"
        else:
            literal_parts = [re.escape(part) for part in line.split(GAP)]
            pattern += ".*".join(literal_parts) + r"\n"
    text = "".join(line + "\n" for line in _lines(output))
    return re.fullmatch(pattern, text) is not None


def assert_sample(page: str | Path, name: str, output: str) -> None:
    """Fail unless the sample called `name` in `page` shows `output`."""
    sample = read_sample(page, name)
    assert sample.replace(GAP, "").strip(), f"the sample {name} in {page} shows nothing"
    assert matches(sample, output), (
        f"the sample {name} in {page} shows:\n{sample}\nbut the output is:\n{output}"
    )


def assert_excerpt(page: str | Path, name: str, output: str) -> None:
    """As `assert_sample`, for a sample that leaves out the start and the end of the output."""
    sample = read_sample(page, name)
    assert matches(f"{GAP}\n{sample}{GAP}\n", output), (
        f"the sample {name} in {page} shows:\n{sample}\nwhich is not part of:\n{output}"
    )


def python_blocks(page: str | Path) -> list[str]:
    """All the Python in `page`, in its order."""
    return re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.S | re.M)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip("\n").splitlines()]
