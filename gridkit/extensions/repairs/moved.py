"""Headers that are gone, and what stands in for each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.log import Error
from gridkit.extensions.repairs.rule import OURS, Action, Rule, StandIn
from gridkit.extensions.repairs.source import Tree

_TH_NAMES = {
    "th.h": "TH.h THGeneral.h THBlas.h THMath.h THTensor.h THTensor.hpp THHalf.h",
    "thc.h": "THC.h THCGeneral.h THCGeneral.hpp THCBlas.h THCStream.h THCTensor.h THCTensor.hpp "
    "THCTensorMath.h THCTensorCopy.h THCTensorRandom.h THCCachingAllocator.h THCAllocator.h "
    "THCCachingHostAllocator.h THCAtomics.cuh THCDeviceUtils.cuh THCNumerics.cuh THCApply.cuh "
    "THCDeviceTensor.cuh THCDeviceTensorUtils.cuh THCReduceApplyUtils.cuh THCAsmUtils.cuh "
    "THCTensorMathReduce.cuh THCTensorInfo.cuh THCTensorTypeUtils.cuh THCHalf.h",
}
# Both folders used to be on the include path as well.
TH = {
    prefix + name: f"{OURS}/{ours}"
    for ours, names in _TH_NAMES.items()
    for name in names.split()
    for prefix in ("", ours.removesuffix(".h").upper() + "/")
}
_C10D = ("ProcessGroup", "ProcessGroupNCCL", "ProcessGroupGloo", "Store", "Types", "Utils", "Work")
MOVED = {
    "ATen/CUDAGeneratorImpl.h": "ATen/cuda/CUDAGeneratorImpl.h",
    "ATen/CUDAGenerator.h": "ATen/cuda/CUDAGeneratorImpl.h",
    "ATen/CPUGenerator.h": "ATen/CPUGeneratorImpl.h",
    "ATen/cuda/CUDAGuard.h": "c10/cuda/CUDAGuard.h",
    "ATen/cuda/CUDAStream.h": "c10/cuda/CUDAStream.h",
    "ATen/SparseTensorUtils.h": "ATen/native/SparseTensorUtils.h",
    "ATen/Error.h": "c10/util/Exception.h",
    "ATen/core/Error.h": "c10/util/Exception.h",
    "ATen/Half.h": "c10/util/Half.h",
    "ATen/core/Half.h": "c10/util/Half.h",
    "ATen/optional.h": "c10/util/Optional.h",
    "c10/util/variant.h": "variant",
    "torch/tensor.h": "torch/types.h",
    # These have no successor. Most code includes them without using them.
    "ATen/Type.h": "ATen/ATen.h",
    "ATen/NamedTensorUtils.h": "ATen/ATen.h",
    "ATen/LegacyTHFunctionsCPU.h": "ATen/ATen.h",
    "ATen/LegacyTHFunctionsCUDA.h": "ATen/ATen.h",
    **{f"c10d/{name}.hpp": f"torch/csrc/distributed/c10d/{name}.hpp" for name in _C10D},
    "nvToolsExt.h": "nvtx3/nvToolsExt.h",
    "nvToolsExtCuda.h": "nvtx3/nvToolsExtCuda.h",
    "nvToolsExtCudaRt.h": "nvtx3/nvToolsExtCudaRt.h",
    "math_functions.hpp": "cuda_runtime.h",
    "device_functions.hpp": "cuda_runtime.h",
    "cub/iterator/counting_input_iterator.cuh": f"{OURS}/cub.h",
    "cub/iterator/constant_input_iterator.cuh": f"{OURS}/cub.h",
    "cub/iterator/transform_input_iterator.cuh": f"{OURS}/cub.h",
    "cub/iterator/discard_output_iterator.cuh": f"{OURS}/cub.h",
}


def is_missing(header: str, successor: str, installed: Installed) -> bool:
    """Only where the library that it belonged to is known, and has the successor."""
    if successor == f"{OURS}/cub.h":
        successor = "cub/cub.cuh"
    elif successor.startswith(OURS) or successor == "variant":
        successor = "ATen/ATen.h"
    return installed.has(successor) and not installed.has(header)


@dataclass(frozen=True)
class _Missing(Rule):
    successors: Mapping[str, str]

    def foresee(self, tree: Tree, installed: Installed) -> Iterator[Action]:
        for source in tree.built:
            for header in (include[2] for include in source.includes(only_live=True)):
                successor = self.successors.get(header)
                is_gone = successor and is_missing(header, successor, installed)
                if successor and is_gone and not tree.find(header, source):
                    yield StandIn(source, header, successor)

    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        if successor := self.successors.get(error.missing_header):
            yield StandIn(error.source, error.missing_header, successor)


RULES: list[Rule] = [
    _Missing("thc_headers", "torch no longer has TH and THC. Compatibility headers stand in.", TH),
    _Missing("moved_header", "A header has moved or is gone. Its successor stands in.", MOVED),
]
