"""Draws the README's picture: python docs/figure.py

It measures nothing. Each bar is a wall time in the first table under "On a GPU" in performance.md,
and all bars have one scale. The commit in the title is the one that this section names.
"""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent
COLOURS = ("#1f6feb", "#59636e", "#afb8c1")
LEFT, LONGEST, BAR, WIDTH = 290, 410, 13, 760


def draw() -> str:
    section = (DOCS / "performance.md").read_text("utf-8").split("## On a GPU")[1].split("\n## ")[0]
    commit = re.findall(r"commit (\w{7})", section)[0]
    first = next(block for block in section.split("\n\n") if block.startswith("| "))
    table = [line.strip("|").split("|") for line in first.splitlines() if line.startswith("| ")]
    (_, *libraries), *rows = [[cell.strip(" *") for cell in row] for row in table]
    times = {work: [re.findall(r"[\d.]+", cell)[0] for cell in cells] for work, *cells in rows}
    scale = LONGEST / max(float(time) for row in times.values() for time in row)

    title = f"H100, commit {commit}: ms for a step with its maps. The peers had a slower host."
    parts = [_text(16, 24, title, 'font-size="15" font-weight="bold"')]
    for at, (library, colour) in enumerate(zip(libraries, COLOURS, strict=True)):
        x = LEFT + (0, 80, 200)[at]
        parts += [_bar(x, 37, BAR, colour), _text(x + 18, 48, library)]
    y = 62
    for work, row in times.items():
        parts.append(_text(LEFT - 10, y + 24, work, 'text-anchor="end"'))
        for time, colour in zip(row, COLOURS, strict=True):
            length = float(time) * scale
            parts += [_bar(LEFT, y, length, colour), _text(LEFT + length + 5, y + 11, time)]
            y += BAR
        y += 9
    size = f'width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}"'
    font = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    paper = f'<rect width="{WIDTH}" height="{y}" rx="6" fill="#fff"/>'
    return "\n".join([start, paper, *parts, "</svg>", ""])


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{words}</text>'


if __name__ == "__main__":
    (DOCS / "h100.svg").write_text(draw(), "utf-8")
