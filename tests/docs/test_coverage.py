"""The manual has each setting, code and public name, and each heading that the source cites."""

import ast
import re

import gridkit
from gridkit import compat, sparse, testing
from gridkit.base.findings import Code
from tests.support.helpers import ROOT
from tests.support.samples import DOCS

NAME = re.compile(r"_?[A-Z][A-Z0-9_]+")
# What the source calls an environment: os.environ, env, seen.env, self._env and getenv.
ENVIRONMENT = re.compile(r"(?:\b|_)(?:env|environ|getenv)\b")
MACROS = re.compile(r"GRIDKIT_(?:OWN_|CASE_TYPE|FAIL_UNLESS)")  # Of the repairs' C++.
# Lists of names that are looked up elsewhere than where they stand.
LISTS = re.compile(r"VARIABLE|MIRROR|\w*SETTINGS|\w*FLAGS")


def sources(*folders, suffixes=(".py", ".h", ".cpp", ".cu", ".sh")):
    for folder in folders:
        yield from (file for file in (ROOT / folder).rglob("*") if file.suffix in suffixes)


def names_in(node):
    constants = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
    return {text for text in constants if isinstance(text, str) and NAME.fullmatch(text)}


def variables_of(text):
    """Names in capitals that are an index, an argument or a member of an environment."""
    found = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Assign):
            if LISTS.fullmatch(ast.unparse(node.targets[0])):
                found |= names_in(node.value)
        elif isinstance(node, ast.Call | ast.Subscript | ast.Compare | ast.ListComp):
            names = names_in(node)
            if names and ENVIRONMENT.search(ast.unparse(node)):
                found |= names
    return {name for name in found if not name.endswith("_") and name != "_FLAGS"}


def listed():
    return set(re.findall(r"`(_?[A-Z][A-Z0-9_]+)[`=]", (DOCS / "settings.md").read_text("utf-8")))


def test_each_way_to_read_a_variable_is_seen():
    text = 'os.getenv("A1"); env["B1"]; "C1" in seen.env; switch(env, "D1"); print("E1")'
    assert variables_of(text) == {"A1", "B1", "C1", "D1"}


def test_the_settings_have_each_of_gridkits_own_variables_and_no_stale_one():
    text = "".join(
        file.read_text("utf-8") for file in sources("gridkit", "csrc", "scripts", "tests")
    )
    used = {name for name in re.findall(r"\b_?GRIDKIT_[A-Z_]+", text) if not MACROS.match(name)}
    assert used == {name for name in listed() if "GRIDKIT" in name}


def test_the_settings_have_each_other_variable():
    read = set()
    for file in sources("gridkit", suffixes=[".py"]):
        read |= variables_of(file.read_text("utf-8"))
    assert {"CUDA_HOME", "TORCH_CUDA_ARCH_LIST", "XDG_CACHE_HOME"} <= read
    values = {"APPEND", "PREPEND", "FATAL"}  # Parts of names, and a value.
    assert {name for name in read - listed() - values if not name.startswith("SLURM_")} == set()


def test_each_code_of_a_finding_has_an_entry():
    page = (DOCS / "troubleshooting.md").read_text("utf-8").partition("## Findings")[2]
    assert [code for code in Code if f"`{code.value}`" not in page] == []


def test_the_reference_has_each_public_name():
    pages = "".join(page.read_text("utf-8") for page in (DOCS / "reference").glob("*.md"))
    modules = (gridkit, sparse, testing, compat)
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert sorted(re.findall(r"^::: (\S+)", pages, re.M)) == sorted(public)


def test_the_pages_and_headings_that_the_source_cites_exist():
    for file in sources("gridkit", "csrc", "scripts"):
        text = re.sub(r"\s*\n\s*(?://|#)?\s*", " ", file.read_text("utf-8"))
        for heading, page in re.findall(r'(?:"([A-Z][^"]{2,40})" in )?docs/([\w-]+\.md)', text):
            headings = re.findall(r"^#+ (.*)", (DOCS / page).read_text("utf-8"), re.M)
            assert not heading or heading in headings, f"{file} cites {heading!r} in {page}"
