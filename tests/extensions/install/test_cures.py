"""What an install advises after a failure."""

import json
import pickle
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from gridkit.base.findings import Code, Cure, Finding, FindingError
from gridkit.cli import attempts
from gridkit.extensions.install import batch, failures, pipeline
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.targets import Wanted
from gridkit.extensions.plan import plan_for_torch
from tests.extensions.test_plan import python
from tests.support.machines import machine

OTHER_TORCH = "ImportError: _C.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs"


@pytest.fixture
def setup(tmp_path):
    return replace(plan_for_torch(machine([86], ["12.4"]), python(tmp_path, "12.4")), work=tmp_path)


def test_the_cure_travels_with_a_finding_and_is_not_in_its_json():
    finding = replace(Finding.error(Code.TORCH_ABI, "a", "b", "c"), cure=Cure.REBUILD, line="d")
    copy = pickle.loads(pickle.dumps(replace(finding, subject="e")))
    assert (copy.cure, copy.line) == (Cure.REBUILD, "d")
    assert list(asdict(copy)) == ["code", "severity", "subject", "message", "fix"]
    assert Finding.from_json(json.loads(json.dumps(asdict(copy)))).cure == Cure.NONE


def test_torchs_version_need_not_be_in_the_output(setup):
    (finding,) = failures.causes(OTHER_TORCH, setup)
    assert "torch 2.6.0" in finding.message and finding.line == OTHER_TORCH


@pytest.mark.parametrize(
    ("order", "ending"),
    [
        (Order("op"), "its setup.py and any prebuilt binaries."),
        (Order("op", repair=False), "any prebuilt binaries. Or leave out --no-repair."),
        (Order("op-1-py3-none-any.whl"), "--no-build-isolation --no-cache-dir ."),
    ],
)
def test_a_new_build_is_not_the_advice_for_one_just_made(setup, monkeypatch, order, ending):
    def fail():
        raise FindingError(*failures.causes(OTHER_TORCH, setup))

    monkeypatch.setattr(pipeline, "Builder", lambda *_: SimpleNamespace(get_sources=fail))
    (finding,) = attempts.to_json(batch.install(Wanted(order, [order]), setup, print)[0])[
        "findings"
    ]
    assert finding["fix"].endswith(ending)
