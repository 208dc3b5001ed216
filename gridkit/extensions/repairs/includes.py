"""Includes that used to come with other headers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.log import Error
from gridkit.extensions.repairs.rule import Action, Include, Rule
from gridkit.extensions.repairs.source import Tree

_FLOAT_LIMITS = "(?:FLT|DBL)_(?:MAX|MIN|EPSILON)"
# Each header, and patterns for its names without their namespace.
_STD = {
    "cfloat": _FLOAT_LIMITS,
    "climits": "U?(?:INT|LONG|LLONG|SHRT|CHAR)_(?:MAX|MIN) CHAR_BIT",
    "cstdint": r"u?int(?:_fast|_least)?(?:\d+|ptr|max)_t U?INT\d+_(?:MAX|MIN) SIZE_MAX",
    "cstddef": "size_t ptrdiff_t",
    "cstdio": "f?printf sn?printf stderr stdout fflush fopen FILE",
    "cstdlib": "exit abort malloc calloc free s?rand getenv atoi l?l?abs EXIT_FAILURE",
    "cstring": "mem(?:cpy|set|cmp|move) str(?:len|n?cmp|n?cpy)",
    "cassert": "assert",
    "cmath": "sqrtf? powf? expf? log2? floorf? ceilf? fabsf? isnan isinf isfinite M_PI",
    "ctime": "clock CLOCKS_PER_SEC",
    "algorithm": "(?:stable_|partial_)?sort (?:min|max)(?:_element)? find(?:_if)? fill(?:_n)? "
    "copy(?:_n|_if)? transform reverse unique (?:lower|upper)_bound for_each clamp shuffle "
    "count(?:_if)? remove_if nth_element (?:all|any|none)_of",
    "numeric": "iota accumulate partial_sum inner_product",
    "limits": "numeric_limits",
    "stdexcept": "(?:runtime|logic|domain|length|overflow)_error invalid_argument out_of_range",
    "iostream": "cout cerr endl ostream",
    "sstream": "[io]?stringstream",
    "fstream": "[io]?fstream",
    "iomanip": "setw setprecision setfill",
    "functional": "function bind greater",
    "memory": "(?:unique|shared|weak)_ptr make_(?:unique|shared)",
    "utility": "pair make_pair exchange move forward swap",
    "tuple": "tuple make_tuple tie",
    "string": "string to_string",
    "queue": "queue priority_queue",
    "mutex": "mutex lock_guard unique_lock call_once once_flag",
    "thread": "thread this_thread",
    "random": r"mt19937(?:_64)? random_device default_random_engine \w+_distribution",
    "iterator": "back_inserter",
    **{
        name: name
        for name in (
            *("array", "vector", "map", "set", "unordered_map", "unordered_set", "deque", "list"),
            *("stack", "optional", "variant", "atomic", "chrono", "bitset", "complex"),
            *("string_view", "condition_variable"),
        )
    },
}
# Where the header is not thrust/NAME.h or thrust/iterator/NAME.h.
_THRUST = {
    "execution_policy": "device host seq",
    "system/cuda/execution_policy": "cuda",
    "sort": r"(?:stable_)?sort(?:_by_key)? is_sorted",
    "scan": r"(?:in|ex)clusive_scan(?:_by_key)?",
    "transform_scan": "transform_(?:in|ex)clusive_scan",
    "reduce": "reduce_by_key",
    "unique": r"unique_\w+",
    "remove": r"remove_\w+",
    "extrema": "(?:min|max|minmax)_element min max",
    "binary_search": "(?:lower|upper)_bound equal_range",
    "copy": "copy_(?:if|n)",
    "count": "count_if",
    "find": "find_if",
    "fill": "fill_n",
    "replace": r"replace_\w+",
    "partition": "stable_partition",
    "logical": "(?:all|any|none)_of",
    "set_operations": r"set_\w+",
    "tuple": "make_tuple get tie",
    "pair": "make_pair",
    "device_ptr": "device_pointer_cast raw_pointer_cast",
    "functional": "plus minus multiplies maximum minimum greater less (?:not_)?equal_to",
}
_CUDA_AND_TORCH = {
    "ATen/cuda/CUDAContext.h": r"(?:at::)?(?:cuda::)?get(?:Current|Default)CUDA\w+ at::cuda "
    r"(?:at::)?cuda::(?:get\w*DeviceProperties|CUDAStream|current_device|warp_size) "
    "AT_CUDA_CHECK TORCH_CUDABLAS_CHECK",
    "c10/cuda/CUDAGuard.h": r"(?:(?:at|c10)::cuda::)?(?:Optional)?CUDA(?:Stream)?Guard",
    "c10/cuda/CUDAStream.h": r"c10::cuda(?:::get\w*Stream\w*|::CUDAStream)?",
    "c10/cuda/CUDAException.h": "C10_CUDA_(?:CHECK|KERNEL_LAUNCH_CHECK)",
    "c10/cuda/CUDACachingAllocator.h": "(?:at|c10)::cuda::CUDACachingAllocator",
    "ATen/cuda/CUDAApplyUtils.cuh": r"at::cuda::(?:getApply\w+|CUDA_tensor_apply2|TensorArgType)",
    "ATen/cuda/detail/IndexUtils.cuh": "at::cuda::detail::(?:get)?TensorInfo",
    "ATen/cuda/detail/KernelUtils.h": "CUDA_KERNEL_LOOP at::cuda::detail::GET_BLOCKS",
    "ATen/cuda/Atomic.cuh": r"gpuAtomic\w+",
    "ATen/cuda/DeviceUtils.cuh": r"WARP_(?:SHFL\w*|BALLOT) doLdg",
    "ATen/cuda/CUDAGeneratorImpl.h": "at::CUDAGeneratorImpl at::PhiloxCudaState",
    "ATen/AccumulateType.h": "(?:at::)?acc_type",
    "ATen/Parallel.h": "(?:at|torch)::(?:parallel_for|parallel_reduce|get_num_threads)",
    "ATen/ceil_div.h": "at::(?:ceil_div|round_up)",
    "ATen/TensorUtils.h": r"(?:at::)?(?:TensorArg|check(?:Backend|All\w+|Same\w+|Contiguous))",
    "ATen/ATen.h": r"AT_DISPATCH_\w+_TYPES\w* (?:at::)?Tensor",
    "c10/util/Logging.h": "TORCH_D?CHECK_(?:EQ|NE|LT|LE|GT|GE|NOTNULL) D?CHECK V?LOG",
    "c10/util/Exception.h": "TORCH_CHECK AT_ERROR AT_ASSERTM?",
    "torch/extension.h": "torch::Tensor PYBIND11_MODULE",
    "cuda_runtime.h": "cuda(?:Stream_t|Error_t|Success|GetLastError|Malloc|Memcpy|Free) dim3",
    "cuda_fp16.h": "__half2? half2? __float2half __half2float",
    "cuda_bf16.h": "(?:__)?nv_bfloat162?",
    "cublas_v2.h": r"cublas\w+_t",
    "math_constants.h": r"CUDART_(?:INF|NAN|PI)\w*",
    "cub/cub.cuh": r"cub::(?:Block|Warp|Device)\w+",
    "cooperative_groups/reduce.h": "cooperative_groups::(?:reduce|plus)",
}
# Outside std only these have the overloads for float. With the others, abs(-1.5) is 1.
_WITH_OVERLOADS = {"cmath": "math.h", "cstdlib": "stdlib.h"}
# Headers known not to bring <cfloat>. With any other, only the compiler can tell.
_WITHOUT_CFLOAT = re.compile(r"cuda(_runtime(_api)?)?\.h|c?(stdio|stdlib|math|assert)(\.h)?|vector")


def _look_up(name: str, table: dict[str, str]) -> str | None:
    matching = (key for key, names in table.items() if re.fullmatch(names.replace(" ", "|"), name))
    return next(matching, None)


def _header_for(name: str, installed: Installed) -> str | None:
    scope, _, rest = name.partition("::")
    member = rest.partition("::")[0]
    if scope == "thrust":
        plain = member.removeprefix("make_")
        stems = (_look_up(member, _THRUST), member, f"iterator/{plain}")
        return next(filter(installed.has, (f"thrust/{stem}.h" for stem in stems)), None)
    if scope == "std":
        return _look_up(member, _STD)
    if scope == "at" and installed.has(f"ATen/ops/{rest}.h"):
        return "ATen/ATen.h"
    header = _look_up(name, _CUDA_AND_TORCH)
    if header is None and not rest:
        # A bare `sort` or `map` is as likely to be the project's own mistake.
        header = _look_up(name, {key: names for key, names in _STD.items() if _is_from_c(key)})
        return _WITH_OVERLOADS.get(header or "", header)
    return header


def _is_from_c(header: str) -> bool:
    return header.startswith("c") and header not in ("chrono", "complex", "condition_variable")


@dataclass(frozen=True)
class _MissingInclude(Rule):
    def foresee(self, tree: Tree, installed: Installed) -> Iterator[Action]:
        for unit in tree.built:
            if unit.path.suffix != ".cu" or not re.search(rf"\b{_FLOAT_LIMITS}\b", unit.live_code):
                continue
            is_included = any(unit in tree.with_includes(s) for s in tree.units if s is not unit)
            is_plain = all(_WITHOUT_CFLOAT.fullmatch(include[2]) for include in unit.includes())
            if is_plain and not is_included and not unit.defines(_FLOAT_LIMITS):
                yield Include(unit, "cfloat")

    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        headers = [_header_for(name, installed) for name in error.unknown_names]
        if re.search("no instance of overloaded function 'atomicAdd'", error.message):
            headers.append("ATen/cuda/Atomic.cuh")  # It has those for Half and int64_t.
        if re.search("incomplete type.*at::Tensor|at::Tensor.* incomplete", error.message):
            headers.append("ATen/ATen.h")
        for header in filter(None, headers):
            yield Include(error.source, header)


RULES: list[Rule] = [
    _MissingInclude("missing_include", "A header that used to come with another one is included.")
]
