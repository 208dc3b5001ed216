"""Which Python modules of a wheel to try. It reads them, and runs nothing."""

import ast
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

# find_packages() sweeps these up, and nobody imports them.
_STRAYS = re.compile(
    r"(test|example|demo|doc|tool|script|benchmark|config|setup)s?|tests?_.*|.*_test|__main__"
)
_OPERATOR = re.compile(r"\bload_library\(")


@dataclass(frozen=True)
class Module:
    name: str
    is_wrapper: bool  # Whether it loads one of the wheel's binaries, and is safe to import.
    of_torch: tuple[str, ...]  # The statements with which it always imports from torch.

    @property
    def top(self) -> str:
        return self.name.partition(".")[0]


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names]
    return []


def _is_a_script(tree: ast.Module) -> bool:
    """Importing one would run it."""
    defines = any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in tree.body)
    loops = any(isinstance(node, ast.For | ast.While | ast.With) for node in tree.body)
    calls = (
        ast.unparse(node.value.func)
        for node in tree.body
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    )
    acts = any(not re.search("load_library|register|warn|log", call) for call in calls)
    computes = any(isinstance(n, ast.Call) for node in tree.body for n in ast.walk(node))
    return loops or acts or (computes and not defines)


def _read(name: str, path: Path, binaries: Collection[str]) -> Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of its escape sequences.
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return Module(name, is_wrapper=False, of_torch=())
    words = {w for node in ast.walk(tree) for each in _imported(node) for w in each.split(".")}
    loads = not words.isdisjoint(binaries) or bool(_OPERATOR.search(ast.unparse(tree)))
    of_torch = (
        ast.unparse(node)
        for node in tree.body
        if _imported(node) and all(each.startswith("torch.") for each in _imported(node))
    )
    return Module(name, loads and not _is_a_script(tree), tuple(of_torch))


def find(unpacked: Path, binaries: Collection[str]) -> Iterator[Module]:
    """`binaries` are the last parts of the names of its compiled modules."""
    for path in sorted(unpacked.rglob("*.py")):
        parts = path.relative_to(unpacked).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if parts and all(part.isidentifier() and not _STRAYS.fullmatch(part) for part in parts):
            yield _read(".".join(parts), path, binaries)
