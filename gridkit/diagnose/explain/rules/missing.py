"""A package whose compiled half is not there."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.names import KERNEL_PACKAGES, is_compiled
from gridkit.diagnose.explain.rule import InWarnings, Rule, Says
from gridkit.diagnose.explain.rules.common import INSTALL, REBUILD

_BUILD_IT = (
    "Install a wheel for your Python, torch and CUDA, or build the package that has the module. "
    f"With a CUDA build of torch and CUDA_HOME set, go to its setup.py, {REBUILD} Some skip the "
    "compiled part unless setup.py is given a switch, such as FORCE_CUDA=1, MMCV_WITH_OPS=1, "
    "BASICSR_EXT=True or APEX_CUDA_EXT=1. Then run from outside the source folder, which would "
    "hide what was installed, or install with -e."
)
_CURE = f"`gridkit doctor PACKAGE` says which it is, and {INSTALL} builds it."
_MODULE_MISSING = Cause(
    Code.EXTENSION_MISSING,
    "the compiled module {module} is not there. It was never built, was built for another Python, "
    "or is hidden by a source folder in the current directory.",
    _BUILD_IT,
    cure=_CURE.replace("PACKAGE", "{module!q}"),
)
DID_NOT_LOAD = Cause(
    Code.EXTENSION_MISSING,
    "the package went on without its compiled module, which was never built or does not load.",
    f"Import torch and then that module by hand, to see why. {_BUILD_IT}",
    cure=_CURE,
)
_BUILD_JUST_IN_TIME = (
    "Check that nvcc of torch's CUDA version, a C++ compiler and ninja are on PATH. Then run one "
    "process, and read the first error of its build, after deleting"
)
_COMPILED_PART = r"(?:kernels?|extensions?|\bops)"
_NO_MODULE = r"No module named '?(?P<module>[\w.]+)"


def _is_compiled(values: Values) -> bool:
    return is_compiled(values["module"])


RULES = (
    Rule(
        [r": (?P<folder>/.*/torch_extensions/.*)/[^/]+\.so: cannot open shared"],
        [
            Cause(
                Code.EXTENSION_MISSING,
                "a just-in-time build left no binary: it failed earlier, or in another process.",
                f"{_BUILD_JUST_IN_TIME} the cached build: rm -r {{folder!q}}",
            ),
            Cause(
                Code.BUILD_PROCESS,
                "torch does not build again while that folder is there, or another process holds "
                "it.",
                "Run one process after: rm -r {folder!q}",
            ),
        ],
        examples=[
            (
                "ImportError: /h/torch_extensions/a b/op.so: cannot open shared object file",
                "rm -r '/h/torch_extensions/a b'",
            )
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [
            r"Setting up PyTorch plugin .* Failed",
            r"No module named '(?:\w+_plugin|fused|upfirdn2d|cpu_adam|fused_adam)'",
            r"Failed to build CUDA kernels for",
            r"imp\.find_module\(module_name",
        ],
        [
            Cause(
                Code.EXTENSION_MISSING,
                "a just-in-time build left no module: it failed earlier, or in another process.",
                f"{_BUILD_JUST_IN_TIME} its folder under ~/.cache/torch_extensions.",
                on_windows='Work in Visual Studio\'s "x64 Native Tools Command Prompt". '
                f"{_BUILD_JUST_IN_TIME} %LOCALAPPDATA%\\torch_extensions.",
            )
        ],
        examples=[
            'Setting up PyTorch plugin "bias_act_plugin"... Failed!',
            "ModuleNotFoundError: No module named 'upfirdn2d_plugin'",
            "file, path, description = imp.find_module(module_name, [path])",
            "UserWarning: Failed to build CUDA kernels for upfirdn2d.\nRuntimeError: no",
        ],
        harmless=['Setting up PyTorch plugin "bias_act_plugin"... Done.'],
        says=Says.SYMPTOM,
        in_warnings=InWarnings.CAUGHT,
    ),
    Rule(
        [
            rf"(?:Error|traceback\)): {_NO_MODULE}",
            r"cannot import name '?(?P<module>\w+)",
            r"\bname '(?P<module>\w+)' is not defined",
            r"Error: module '[\w.]+' has no attribute '(?P<module>_C|_ext|_backend)'",
            r"Error: (?:\S*/)?(?P<module>(?!lib)\w+)[\w.-]*\.so: cannot open shared",
        ],
        [_MODULE_MISSING],
        examples=[
            ("ModuleNotFoundError: No module named 'mmcv._ext'", "mmcv._ext"),
            "ModuleNotFoundError: No module named 'fused_layer_norm_cuda'",
            "ModuleNotFoundError: No module named 'diff_gaussian_rasterization'",
            "ImportError: cannot import name '_C' from 'pytorch3d' (pytorch3d/__init__.py)",
            "NameError: name '_C' is not defined",
            "AttributeError: module 'ops' has no attribute '_C'",
            "ImportError: /src/ops/_roi_pooling.so: cannot open shared object file",
        ],
        harmless=[
            "ModuleNotFoundError: No module named 'librosa'",
            "ModuleNotFoundError: No module named '_bz2'",
            "ModuleNotFoundError: No module named '_init_paths'",
            "NameError: name 'model' is not defined",
        ],
        accept=_is_compiled,
        says=Says.SYMPTOM,
    ),
    Rule(
        [
            r"Failed to load custom C\+\+ ops",
            r"can't load C\+\+/CUDA extensions",
            r"placeholder wheel",
        ],
        [DID_NOT_LOAD],
        examples=[
            "UserWarning: Failed to load custom C++ ops. Running on CPU\nRuntimeError: no",
            "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions.\nRuntimeError: no",
            "ImportError: This is the kaolin placeholder wheel",
        ],
        says=Says.SYMPTOM,
        in_warnings=InWarnings.CAUGHT,
    ),
    Rule(
        [
            r"'NoneType' object has no attribute '\w*(?:fwd|bwd|forward|backward|cuda|kernel)\w+'",
            r"'NoneType' object has no attribute '\w+_(?:fwd|bwd|forward|backward|cuda)'",
            r"'_OpNamespace' (?:'\w+' )?object has no attribute",
            r"Error: No such operator \w+::",
            r"Unknown builtin op: (?!aten|prim)\w+::",
            r"Found empty `[\w-]+` meta package",
            r"Error: operator \w+::\w+ does not exist",
            rf"Error:.*{_COMPILED_PART} (?:could|is|are|was|were) not (?:be )?(?:loaded|built"
            rf"|compiled)",
            rf"Error:.*{_COMPILED_PART} (?:is |are )?not (?:\w+ly )?(?:installed|available|found)",
            r"Error:.*(?:Failed to|Could not|Cannot|Unable to) (?:load|import|find) .*"
            rf"\b(?:C\+\+|CUDA|compiled|native) {_COMPILED_PART}",
            r"(?:Error|Exception).*requires? cuda extensions",
            r"Could not find module '_\w+_(?:cpu|cuda)' in",
            r"does not define module export function",
            r"'NoneType' object has no attribute 'origin'",
            r"Please compile \w+ CUDA op",
            r"\bSM\d+ kernel is not available",
            r"Could not load any \w+ library",
            r"Error: .*Could not (?:find|load this library:) \S+\.(?:so|pyd)\b",
            r"Error: .*Could not find shared object file",
            r"Error: .*Failed to (?:import|load) (?-i:lib[a-z]+)\b",
        ],
        [DID_NOT_LOAD],
        examples=[
            "AttributeError: 'NoneType' object has no attribute 'forward_pass'",
            "AttributeError: 'NoneType' object has no attribute 'causal_conv1d_fwd'",
            "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'",
            "RuntimeError: No such operator xformers::efficient_attention_forward",
            "Unknown builtin op: torch_sparse::ptr2ind.",
            "RuntimeError: Found empty `transformer-engine` meta package installed.",
            "RuntimeError: operator _C::rms_norm does not exist",
            "AssertionError: AWQ kernels could not be loaded.",
            "ImportError: CUDA extension not installed.",
            "AttributeError: 'NoneType' object has no attribute 'origin'",
            "ImportError: Failed to load the C++ extension",
            "RuntimeError: apex.optimizers.FusedAdam requires cuda extensions",
            "ImportError: Could not find module '_version_cpu' in torch_sparse",
            "ImportError: dynamic module does not define module export function (PyInit__C)",
            "Please compile MultiScaleDeformableAttention CUDA op with the following commands:",
            "SM89 kernel is not available. Make sure you GPUs with compute capability 8.9.",
            "[ops] CRITICAL: Could not load any common_ops library!",
            "FileNotFoundError: Error: Could not find /env/ops/lib/libops.so",
            "FileNotFoundError: Could not find shared object file for the torch lib.",
            "ImportError: Failed to import libops. This could be due to an incomplete install.",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"'NoneType' object (?:has no attribute|is not callable)"],
        [DID_NOT_LOAD],
        examples=[
            "return getattr(_C, name)(*args)\nAttributeError: 'NoneType' object has no attribute "
            "'march'"
        ],
        harmless=["AttributeError: 'NoneType' object has no attribute 'shape'"],
        applies=lambda values: "calls_compiled" in values,
        says=Says.SYMPTOM,
    ),
    Rule(
        # A warning of a whole package that is absent only offers an option.
        [r"No module named '?(?P<module>\w+\.[\w.]+)", rf"^(?!.*(?:warn|\bnot\b)).*{_NO_MODULE}"],
        [_MODULE_MISSING],
        examples=[
            'WARNING Failed to import from vllm._C with ModuleNotFoundError("No module named '
            "'vllm._C'\")",
            "Cannot import the node: No module named 'nvdiffrast'",
        ],
        harmless=["WARNING: flash-attention not found: No module named 'flash_attn'"],
        accept=_is_compiled,
        says=Says.HINT,
    ),
    Rule(
        [r"^CUDA (?:extension|kernels?(?: for \w+)?) (?:is |are )?not installed"],
        [DID_NOT_LOAD],
        examples=["CUDA extension not installed."],
        says=Says.HINT,
    ),
    Rule(
        [rf"Error: No module named '(?P<package>{KERNEL_PACKAGES})'"],
        [
            Cause(
                Code.EXTENSION_MISSING,
                "{package} is not installed for this Python.",
                "Install its build for your torch and CUDA, as its own instructions say, with the "
                "Python that runs the program.",
            )
        ],
        examples=["ModuleNotFoundError: No module named 'xformers'"],
        accept=lambda values: values["package"] != "triton",
        says=Says.SYMPTOM,
    ),
)
