"""Macros and calls that ATen, c10 and torch have removed."""

from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.rule import ARGUMENTS, OBJECT, OURS, Rewrite, Rule, Supply, renaming

_MACRO_HEADERS = (
    "c10/util/Exception.h",
    "c10/util/Logging.h",
    "c10/util/logging_is_not_google_glog.h",
    "c10/macros/Macros.h",
    "c10/macros/Export.h",
    "torch/headeronly/macros/Macros.h",
    "torch/headeronly/macros/Export.h",
    "ATen/Dispatch.h",
)


def lacks_macro(installed: Installed, name: str) -> bool:
    return installed.lacks(rf"#\s*define {name}\b", *_MACRO_HEADERS)


def lacks_dispatch_on_type(installed: Installed) -> bool:
    return installed.lacks(r"scalar_type\(\s*const at::DeprecatedTypeProperties", "ATen/Dispatch.h")


_DISPATCH_WHY = "The dispatch macros no longer take tensor.type(). They get its scalar type."
_DISPATCH_ERROR = r"DeprecatedTypeProperties.*ScalarType"
_COMPARISONS = [f"{d}CHECK_{op}" for d in ("", "D") for op in ("EQ", "NE", "LT", "LE", "GT", "GE")]
_NOW_IN_STD = (
    "make_unique|to_string|sto(?:i|d|ll|ull)|variant|get_if|holds_alternative|visit|monostate"
    "|in_place|in_place_t|(?:make_)?optional|nullopt|nullopt_t|string_view|apply|void_t|array"
    "|(?:con|dis)junction|negation|bool_constant|(?:make_)?index_sequence|invoke_result_t"
    "|(?:enable_if|conditional|decay|remove_cv|remove_reference)_t"
)
# Not pinv, whose default tolerance differs.
_SAME_IN_LINALG = (
    "cholesky|det|slogdet|inv|solve|solve_triangular|eig|eigh|eigvals|eigvalsh|qr|svd|svdvals"
    "|lstsq|norm|vector_norm|matrix_norm|matrix_power|matrix_exp|multi_dot"
)
_ITEM_TYPES = {"Float": "float", "Double": "double", "Int": "int", "Long": "int64_t"}

RULES: list[Rule] = [
    Rewrite(
        "dispatch_type",
        _DISPATCH_WHY,
        old=r"(\bAT_DISPATCH_\w+\s*\((?:[^,;{}]*::k?[A-Z]\w*\s*,)*[^,;{}]*?(?:\.|->)\s*)"
        r"type(\s*\(\s*\)\s*,)",
        new=r"\1scalar_type\2",
        error=_DISPATCH_ERROR,
        is_gone=lacks_dispatch_on_type,
    ),
    # For a type that reaches the macro through a variable or the project's own macro.
    Supply("dispatch_type", _DISPATCH_WHY, "dispatch.h", names="", error=_DISPATCH_ERROR),
    Rewrite(
        "dispatch_half",
        "AT_DISPATCH_ALL_TYPES_AND_HALF is gone. Half is named as an argument.",
        old=r"\bAT_DISPATCH_ALL_TYPES_AND_HALF\s*\(",
        new="AT_DISPATCH_ALL_TYPES_AND(at::ScalarType::Half, ",
        error="AT_DISPATCH_ALL_TYPES_AND_HALF",
        unless_defined="AT_DISPATCH_ALL_TYPES_AND_HALF",
        is_gone=lambda installed: lacks_macro(installed, "AT_DISPATCH_ALL_TYPES_AND_HALF"),
    ),
    Rewrite(
        "dispatch_case",
        "AT_PRIVATE_CASE_TYPE is gone. The project's own dispatch macros get an equivalent.",
        # Later versions took the operator's name first.
        old=r"\bAT_PRIVATE_CASE_TYPE\s*\((?:[\s\\]*\w+\s*,(?=[\s\\]*(?:::)?(?:at|c10|torch)::"
        r"(?:ScalarType::|k[A-Z])))?",
        new="GRIDKIT_CASE_TYPE(",
        error="AT_PRIVATE_CASE_TYPE",
        unless_defined="AT_PRIVATE_CASE_TYPE",
        is_gone=lambda installed: lacks_macro(installed, "AT_PRIVATE_CASE_TYPE"),
        needs=f"{OURS}/dispatch.h",
    ),
    *renaming(
        "at_check",
        "AT_CHECK and AT_WARN are now called TORCH_CHECK and TORCH_WARN.",
        {"AT_CHECK": "TORCH_CHECK", "AT_WARN": "TORCH_WARN"},
        lacks_macro,
    ),
    Rewrite(
        "at_check",
        "AT_INDEX_ERROR is gone. TORCH_CHECK_INDEX raises the same IndexError.",
        old=r"\bAT_INDEX_ERROR\s*\(",
        new="TORCH_CHECK_INDEX(false, ",
        error="AT_INDEX_ERROR",
        unless_defined="AT_INDEX_ERROR",
    ),
    *renaming(
        "glog_checks",
        "torch now has CHECK_EQ and its kin only as TORCH_CHECK_EQ and so on.",
        {name: f"TORCH_{name}" for name in (*_COMPARISONS, "CHECK_NOTNULL")},
        lacks_macro,
    ),
    *renaming(
        "c10_macros",
        "Macros that c10 has dropped are replaced with what they stood for.",
        {
            "CAFFE2_API": "TORCH_API",
            "C10_FALLTHROUGH": "[[fallthrough]]",
            "C10_HOST_CONSTEXPR": "constexpr",
            "C10_NODISCARD": "[[nodiscard]]",
            "C10_UNUSED": "[[maybe_unused]]",
        },
        lacks_macro,
    ),
    Rewrite(
        "now_in_std",
        "c10 has dropped its copies of parts of the standard library. The originals are used.",
        old=rf"\b(?:c10|at|torch)::(?:guts::)?({_NOW_IN_STD})\b",
        new=r"std::\1",
        error=rf"'(?:{_NOW_IN_STD})'|'(?:c10|at)::guts'|'guts'",
        on_its_line=True,
    ),
    Rewrite(
        "register_operators",
        "torch::jit::RegisterOperators no longer takes functions. torch::RegisterOperators does.",
        old=r"\btorch::jit::RegisterOperators\b(?=(?:\s+\w+)?\s*\(\s*[,)])",
        new="torch::RegisterOperators",
        error="RegisterOperators",
        needs="ATen/core/op_registration/op_registration.h",
    ),
    Rewrite(
        "context_calls",
        "The stream, the device's properties and the cuBLAS handle have moved to at::cuda.",
        old=r"\b(?:(?:at|torch)::)?globalContext\(\)\s*\.\s*(getCurrentCUDAStream|getDeviceProperties"
        r"|getCurrentDeviceProperties|getCurrentCUDABlasHandle)\b",
        new=r"at::cuda::\1",
        error="Context' has no member",
        needs="ATen/cuda/CUDAContext.h",
    ),
    Rewrite(
        "is_variable",
        "is_variable() is gone. A compatibility header gives the answer that it last gave.",
        old=rf"({OBJECT})(\.|->)is_variable\(\)",
        new=lambda found: "gridkit_compat::is_variable({}\\1)".format(
            "*" if found[2] == "->" else ""
        ),
        error="Tensor' has no member.*'is_variable'|'is_variable' in 'at::Tensor",
        unless_defined="is_variable",
        needs=f"{OURS}/variable.h",
    ),
    Rewrite(
        "type_factories",
        "tensor.type() no longer makes tensors. at::empty, at::zeros and at::ones do.",
        old=rf"({OBJECT}\.type\(\))\.(tensor|zeros|ones)\(\s*(\{{[^{{}}]*\}}|\w+\.sizes\(\))?\s*\)",
        new=lambda found: "at::{}({}, \\1)".format(
            found[2].replace("tensor", "empty"), r"\3" if found[3] else "{0}"
        ),
        error="DeprecatedTypeProperties' has no member",
    ),
    Rewrite(
        "type_factories",
        "Functions that make tensors now take the sizes first, and then the type.",
        old=rf"\b((?:at|torch)::(?:zeros|ones|empty|rand|randn))\(\s*"
        rf"({OBJECT}\.type\(\)|(?:at|torch)::(?:CPU|CUDA)\([\w:]+\))\s*,\s*"
        r"(\{[^{}]*\}|\w+\.sizes\(\))\s*\)",
        new=r"\1(\3, \2)",
        error="DeprecatedTypeProperties|no instance of overloaded function|no matching function",
    ),
    Rewrite(
        "item",
        "toCFloat() and its kin are now item<float>() and so on.",
        old=r"(?<=[.>])toC(Float|Double|Int|Long)\(\)",
        new=lambda found: f"item<{_ITEM_TYPES[found[1]]}>()",
        error="no member.*'toC[A-Z]",
    ),
    Rewrite(
        "is_integral_type",
        "isIntegralType must now be told whether bool counts. It did not.",
        old=r"\bisIntegralType\(((?:[^(),]|\([^()]*\))+)\)",
        new=r"isIntegralType(\1, /*includeBool=*/false)",
        error="isIntegralType|too few arguments",
        on_its_line=True,
    ),
    Rewrite(
        "linalg",
        "The namespace torch::linalg is gone. The functions that it forwarded to are called.",
        old=rf"\btorch::linalg::({_SAME_IN_LINALG})\b",
        new=r"torch::linalg_\1",
        error="linalg|must be a class or namespace name",
        on_its_line=True,
    ),
    Rewrite(
        "linalg",
        "at::cholesky is now at::linalg_cholesky.",
        old=rf"\b(at|torch)::cholesky\(({ARGUMENTS})\)",
        new=r"\1::linalg_cholesky(\2)",
        error="'cholesky'",
    ),
    Rewrite(
        "ceil_div",
        "ATenCeilDiv is now at::ceil_div.",
        old=r"\b(?:at::)?cuda::ATenCeilDiv\b",
        new="at::ceil_div",
        error="ATenCeilDiv",
        needs="ATen/ceil_div.h",
    ),
]
