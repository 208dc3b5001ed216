"""Models on the drop-ins, exported to ONNX."""

import pytest

from tests.compat.models import MODELS, cloud, make
from tests.support.onnx_models import Exported, needs_onnx

pytestmark = [needs_onnx, pytest.mark.slow]


@pytest.mark.parametrize("name", MODELS)
def test_one_file_serves_every_cloud(library, name):
    exported = Exported(make(name, library), *cloud(0.03))
    for given in (cloud(0.3, seed=1), cloud(0.01, seed=2), [t[:1] for t in cloud(0.1)], cloud(0)):
        exported.check(*given)
