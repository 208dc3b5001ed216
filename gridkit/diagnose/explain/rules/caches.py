"""The caches of just-in-time compilers: shared between processes, damaged, or locked."""

from dataclasses import replace

from gridkit.base.findings import Code
from gridkit.diagnose import causes
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import worded

# A part of the cache's path, and the variable that moves it.
_VARIABLES = {
    "torchinductor": "TORCHINDUCTOR_CACHE_DIR",
    "inductor_cache": "TORCHINDUCTOR_CACHE_DIR",
    "torch_compile_cache": "VLLM_CACHE_ROOT",
    "torch_extensions": "TORCH_EXTENSIONS_DIR",
    ".triton": "TRITON_CACHE_DIR",
    "triton_cache": "TRITON_CACHE_DIR",
    ".cache/flashinfer": "FLASHINFER_WORKSPACE_BASE",
    ".tilelang": "TILELANG_CACHE_DIR",
    ".cupy": "CUPY_CACHE_DIR",
}
_CACHE = "(?P<cache>" + "|".join(name.replace(".", r"\.") for name in _VARIABLES) + ")"
_VARIABLE = {"variable": lambda values: _VARIABLES[values["cache"].lower()]}
_SHARED = Cause(
    Code.BUILD_PROCESS,
    "processes got in each other's way in a compiler's cache, or an interrupted one left it "
    "damaged. A cache on a network disk is prone to that.",
    "Delete the cache, and set {variable} to a folder on a local disk, one for each rank.",
    on_windows="Delete the cache, and set {variable} to a short path such as C:\\c, as Windows "
    "limits their length. Upgrade torch too.",
)
_LOCKED = worded(causes.STALE_LOCK, lock="~/.cache/torch_extensions/*/*/lock")


def _variable_of_traceback(values: Values) -> str:
    return "TRITON_CACHE_DIR" if values["in_cache"] == "triton" else "TORCHINDUCTOR_CACHE_DIR"


RULES = (
    Rule(
        [
            rf"{_CACHE}.*Stale file handle",
            rf"\[Errno (?:16|17|26|39|116)\] .*{_CACHE}",
            rf"FileNotFoundError: .*No such file or directory: '.*{_CACHE}(?!.*/bin/)",
            rf"FileExistsError: .*{_CACHE}",
            rf"{_CACHE}\S*: file too short",
            rf"(?=.*(?:\.triton|inductor)).*{_CACHE}\S*\.so: cannot open shared",
        ],
        [_SHARED],
        examples=[
            ("ImportError: /h/.triton/cache/A/k.so: cannot stat: Stale file handle", "TRITON_"),
            "OSError: [Errno 16] Device or resource busy: '/h/.triton/cache/A/k.so'",
            (
                "FileNotFoundError: [Errno 2] No such file or directory: '/tmp/torchinductor_u/a'",
                "TORCHINDUCTOR_CACHE_DIR",
            ),
            "FileExistsError: [WinError 183] Cannot create a file: 'torchinductor_u\\\\a.tmp'",
            ("ImportError: /h/torch_extensions/op/op.so: file too short", "TORCH_EXTENSIONS_DIR"),
            "ImportError: /h/.triton/cache/A/k.so: cannot open shared object file",
        ],
        harmless=["df: /root/.triton/autotune: No such file or directory"],
        derive=_VARIABLE,
    ),
    Rule(
        [
            r"JSONDecodeError: ",
            r"UnpicklingError: ",
            r"EOFError: Ran out",
            r"FileNotFoundError: ",
            r"OSError: \[Errno (?:16|17|26|39|116)\]",
        ],
        [_SHARED],
        examples=[
            'File "/env/triton/runtime/cache.py", line 88, in get\nJSONDecodeError: Extra data',
            *(
                f'File "/env/torch/_inductor/codecache.py", line 9, in _lookup_graph\n{error}'
                for error in (
                    "UnpicklingError: pickle data was truncated",
                    "EOFError: Ran out of input",
                    "FileNotFoundError: [Errno 2] No such file or directory",
                    "OSError: [Errno 116] Stale file handle",
                )
            ),
        ],
        harmless=['File "train.py", line 3\nJSONDecodeError: Extra data'],
        applies=lambda values: "in_cache" in values,
        derive={"variable": _variable_of_traceback},
        says=Says.SYMPTOM,
    ),
    Rule(
        [rf"\[Errno (?:13|30)\] .*{_CACHE}"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the compiler's cache is not writable.",
                "Set {variable} to a folder of your own.",
            )
        ],
        examples=[
            ("PermissionError: [Errno 13] Permission denied: '/.triton'", "TRITON_CACHE_DIR")
        ],
        derive=_VARIABLE,
    ),
    Rule(
        [rf"{_CACHE}\S*: failed to map segment"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the compiler's cache is on a disk that is mounted with noexec.",
                "Set {variable} to a folder from which programs may run.",
            )
        ],
        examples=[
            "ImportError: /tmp/torchinductor_u/k.so: failed to map segment from shared object"
        ],
        derive=_VARIABLE,
    ),
    Rule(
        [r"file_baton\.py\", line \d+, in (?:wait|release|try_acquire)", r"\bbaton\.wait\(\)"],
        [_LOCKED],
        examples=[('File "torch/utils/file_baton.py", line 42, in wait', "lock"), "baton.wait()"],
    ),
    Rule(
        [r"as PyTorch extensions root\.*$", r"Setting up PyTorch plugin \"\w+\"\.\.\.$"],
        [
            replace(
                _LOCKED,
                message=f"the log ends where torch takes a build's lock: {_LOCKED.message}",
                on_windows="Delete %LOCALAPPDATA%\\torch_extensions.",
            )
        ],
        examples=[
            "Using /h/.cache/torch_extensions/py310_cu118 as PyTorch extensions root...\n\n",
            'Setting up PyTorch plugin "bias_act_plugin"...',
        ],
        harmless=["Using /h/.cache as PyTorch extensions root...\nLoading extension module op..."],
        says=Says.SYMPTOM,
        ends_log=True,
    ),
    Rule(
        [r"flashinfer\.jit: Loading JIT ops"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the log ends where FlashInfer compiles. If no compiler is running, a killed run "
                "left its lock.",
                "rm -r ~/.cache/flashinfer",
            )
        ],
        examples=["flashinfer.jit: Loading JIT ops: sampling"],
        says=Says.HINT,
        ends_log=True,
    ),
)
