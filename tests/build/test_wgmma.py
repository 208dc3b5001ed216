"""The extra device code for 9.0: when it is built, and that nothing takes it for a fault."""

from collections import Counter

import pytest

from gridkit.base.findings import FindingError
from gridkit.build import recipe
from gridkit.build.audit import audit
from gridkit.build.plan import make_plan
from gridkit.system.binary import coverage
from gridkit.system.binary.fatbin import DeviceCode
from gridkit.system.machine.arch import parse_list
from tests.support.helpers import ROOT
from tests.support.machines import driver, machine
from tests.system.binary.test_coverage import container


@pytest.mark.parametrize(
    ("facts", "is_built"),
    [
        (machine([90]), True),
        (machine(cuda=None), True),
        (machine([90], env={"TORCH_CUDA_ARCH_LIST": "9.0a"}), True),
        (machine([90], ["12.0"]), True),
        (machine([90], ["11.8"]), False),
        (machine([90], env={"GRIDKIT_WGMMA": "0"}), False),
        (machine([89, 100]), False),
    ],
)
def test_a_build_for_9_0_has_it_unless_it_is_switched_off(facts, is_built):
    plan = make_plan(facts)
    _, *objects = recipe.cuda_library(plan, plan.toolkit, ROOT).objects
    assert {recipe.WITH_WGMMA in item.command for item in objects} == {is_built}
    extra = [
        flag for o in objects if "sm90a" in o.source for flag in o.command if "gencode" in flag
    ]
    assert extra == ["-gencode=arch=compute_90a,code=sm_90a"] * is_built


PLAIN = DeviceCode(Counter({container("8.0 9.0", "9.0"): 9}))
WHOLE = DeviceCode(PLAIN.containers + Counter([container("9.0a")]))


def test_the_audit_wants_it_exactly_where_it_was_planned():
    targets = parse_list("8.0;9.0+PTX").targets
    assert audit(WHOLE, targets, wgmma=True) == PLAIN
    with pytest.raises(FindingError, match=r"holds no part for 9\.0a alone"):
        audit(PLAIN, targets, wgmma=True)
    with pytest.raises(FindingError, match=r"holds cubins for 9\.0a"):
        audit(WHOLE, targets)


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_it_changes_no_verdict_on_a_gpu(capability):
    here = driver(capability)
    plain, whole = (
        (coverage.summary(code, *here.gpus, here), coverage.judge("it", code, *here.gpus, here, ""))
        for code in (PLAIN, WHOLE)
    )
    assert whole == plain
