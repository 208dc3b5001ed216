import pytest
import torch

import gridkit
from gridkit.testing._runs import evaluate
from tests.grid.operators import every_operator, on, sample
from tests.support.helpers import assert_agree
from tests.support.streams import captured, filled_late, without_synchronising

pytestmark = pytest.mark.gpu


@every_operator
def test_inputs_filled_late_on_a_side_stream(name):
    case = sample(name, count=1000)
    assert_agree(filled_late(case.native, on("cuda", case.inputs)), case.twin(*case.inputs))


@every_operator
def test_cuda_graph_capture(name):
    case, other = sample(name), sample(name)
    found = captured(case.native, on("cuda", other.inputs), case.inputs)
    assert_agree(found, case.twin(*case.inputs))


def test_the_range_check_cannot_be_captured_and_says_so():
    points = torch.rand(1, 5, 3)
    with pytest.raises(ValueError, match='out_of_range="drop"'):
        captured(gridkit.Gridding(4), [points.cuda()], [points])


@every_operator
def test_no_host_synchronisation(name):
    case = sample(name)
    assert_agree(
        without_synchronising(case.native, on("cuda", case.inputs)), case.twin(*case.inputs)
    )


@every_operator
def test_the_tensors_device_is_used_and_the_current_one_kept(name):
    """With one GPU, the last device is the current one."""
    case, last = sample(name), torch.device("cuda", torch.cuda.device_count() - 1)
    assert_agree(evaluate(case.native, case.inputs, last), evaluate(case.twin, case.inputs))
    assert torch.cuda.current_device() == 0
