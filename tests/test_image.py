import re

from gridkit.system.machine import releases
from gridkit.system.machine.arch import format_list
from gridkit.toolchain import targets
from gridkit.toolchain.facts import Facts
from tests.support.helpers import ROOT


def test_the_default_list_is_the_portable_one_of_the_default_base():
    text = (ROOT / "Dockerfile").read_text()
    version = re.search(r"BUILD_BASE=nvidia/cuda:(\d+\.\d+)", text)[1]
    (release,) = [known for known in releases.RELEASES if str(known.version) == version]
    portable = format_list(targets.fit(Facts(), release).targets)
    assert f'ARG TORCH_CUDA_ARCH_LIST="{portable}"' in text
