"""What a package's Python files import, and what its setup.py builds. Nothing is run."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

_LARGEST_FILE = 2 << 20
_TORCH_BUILDERS = ("CUDAExtension", "CppExtension")
_CATCH_A_FAILED_IMPORT = re.compile(r"ImportError|ModuleNotFoundError|\b(Base)?Exception\b")


@dataclass(frozen=True)
class Import:
    module: str  # Its full name.
    file: Path
    required: bool  # Whether importing the file fails without it.
    may_be_attribute: bool = False  # `from a import b` does not tell what b is.


def text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def parse(text: str) -> ast.Module:
    """A file that this Python cannot parse counts as empty."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of other people's escape sequences.
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return ast.Module([], [])


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _name_given(call: ast.Call) -> str | None:
    given = [*call.args[:1], *(word.value for word in call.keywords if word.arg == "name")]
    if given and isinstance(given[0], ast.Constant) and isinstance(given[0].value, str):
        return given[0].value
    return None


def _forgives(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _CATCH_A_FAILED_IMPORT.search(ast.unparse(handler.type))
    return bool(catches) and not any(isinstance(step, ast.Raise) for step in handler.body)


def _nodes(tree: ast.Module) -> Iterator[tuple[ast.AST, bool]]:
    """Each node, and whether it always runs on import, with nothing to catch its failure."""
    waiting: list[tuple[ast.AST, bool]] = [(tree, True)]
    while waiting:
        node, required = waiting.pop()
        yield node, required
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test):
            children = node.orelse
        elif isinstance(node, ast.Try):
            required = required and not any(map(_forgives, node.handlers))
        elif isinstance(node, ast.With):
            required = required and not any("suppress" in ast.dump(item) for item in node.items)
        elif not isinstance(node, ast.Module | ast.Assign | ast.Expr | ast.ClassDef):
            required = False
        waiting += ((child, required) for child in children)


def _absolute(name: str, package: str) -> str:
    """`name` may start with dots, which count from `package`."""
    rest = name.lstrip(".")
    dots = len(name) - len(rest)
    if not dots:
        return name
    parts = package.split(".")
    return ".".join(filter(None, [*parts[: max(0, len(parts) - dots + 1)], rest]))


def of_file(file: Path, text: str, package: str) -> Iterator[Import]:
    """`package` is the full name of the package that the file lies in."""
    for node, required in _nodes(parse(text)):
        if isinstance(node, ast.Import):
            yield from (Import(alias.name, file, required) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = _absolute("." * node.level + (node.module or ""), package)
            yield Import(base, file, required)
            for alias in node.names:
                yield Import(f"{base}.{alias.name}", file, required, may_be_attribute=True)
        elif isinstance(node, ast.Call) and (name := _name_given(node)):
            if _called(node) in ("import_module", "__import__"):
                yield Import(_absolute(name, package), file, required)
            elif _called(node) == "load_ext":  # OpenMMLab's way to import a compiled submodule.
                yield Import(f"{package.partition('.')[0]}.{name}", file, required)


def may_define(init: Path, name: str) -> bool:
    """Whether a package's __init__.py may give `name` a value other than its own submodule."""
    for node in ast.walk(parse(text_of(init))):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name:
            return True
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in (name, "__getattr__"):
            return True
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = getattr(node, "module", "")
            is_own = isinstance(node, ast.ImportFrom) and source in (None, init.parent.name)
            for alias in node.names:
                if (alias.asname or alias.name) == name and not (is_own and alias.name == name):
                    return True
    return False


@dataclass(frozen=True)
class SetupScript:
    # Those that it names outright and does not call optional, each with its `if`, or with "".
    modules: dict[str, str] = field(default_factory=dict)
    uses_torchs_builder: bool = False


def _modules_built(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _called(node).endswith("Extension"):
            is_optional = any(word.arg == "optional" for word in node.keywords)
            if (name := _name_given(node)) and "*" not in name and not is_optional:
                yield name.replace("/", ".")


def setup_script(folder: Path) -> SetupScript:
    tree = parse(text_of(folder / "setup.py"))
    modules, uses_torchs_builder = dict.fromkeys(_modules_built(tree), ""), False
    for node in ast.walk(tree):
        if getattr(node, "id", getattr(node, "attr", "")) in _TORCH_BUILDERS:
            uses_torchs_builder = True
        if isinstance(node, ast.If) and "__main__" not in (test := ast.unparse(node.test)):
            then = set(_modules_built(ast.Module(node.body, [])))
            otherwise = set(_modules_built(ast.Module(node.orelse, [])))
            for name in then ^ otherwise:
                modules[name] = modules[name] or (test if name in then else f"not ({test})")
    return SetupScript(modules, uses_torchs_builder)
