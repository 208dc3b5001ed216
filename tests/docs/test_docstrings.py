"""Each public name has a docstring with its arguments, its result and an example that runs."""

import doctest
import inspect
import re
import subprocess
import sys

import pytest
import torch

import gridkit
from gridkit import compat, sparse, testing
from tests.support.helpers import ROOT


def public():
    for module in (gridkit, sparse, testing, compat):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) and issubclass(value, gridkit.GridkitError):
                continue
            yield f"{module.__name__}.{name}", value
    for owner in (sparse.SparseTensor, sparse.SyncBatchNorm):
        for name in vars(owner):
            if not name.startswith("_") and inspect.isroutine(getattr(owner, name)):
                yield f"gridkit.sparse.{owner.__name__}.{name}", getattr(owner, name)


PUBLIC = dict(public())


def run_example(name):
    given = {"torch": torch, "gridkit": gridkit, "sparse": sparse}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, given, name, None, 0)
    failed, tried = doctest.DocTestRunner(verbose=False).run(test)
    assert tried and not failed


@pytest.mark.parametrize("name", [name for name in PUBLIC if name != "gridkit.compat.install"])
def test_the_example_runs(name):
    run_example(name)


def test_the_example_of_install_runs_in_a_process_of_its_own():
    code = f"from {__name__} import run_example; run_example('gridkit.compat.install')"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_results_are_described(name):
    value = PUBLIC[name]
    text = inspect.cleandoc(value.__doc__)
    if "arguments and results" in text.splitlines()[0] or "\nAttributes:\n" in text:
        return  # It names its sibling, or is a record that only gridkit makes.
    parameters = inspect.signature(value).parameters
    if not (inspect.isclass(value) and value.__init__ is torch.nn.Module.__init__):
        section = re.search(r"^Args:\n((?: .*\n)+)", text, re.M)
        described = re.findall(r"^    \**(\w+):", section[1], re.M) if section else []
        assert described == [one for one in parameters if one != "self"]
    if inspect.isroutine(value) and value not in (compat.install, testing.trace_dtypes):
        assert re.search(r"^(Returns|Yields):$", text, re.M)
