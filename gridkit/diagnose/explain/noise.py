"""Lines that look like failures and are none. No rule counts in them."""

from gridkit.diagnose.explain.rule import Rule

NOISE = (
    # DeepSpeed links test programs to learn which optional libraries there are.
    Rule(
        [r"cannot find -l(?:aio|cufile)\b", r"LNK1181.*\b(?:aio|cufile)\.lib", r"libcufile\.so"],
        causes=[],
        examples=[
            "compiler_compat/ld: cannot find -laio: No such file or directory",
            "LINK : fatal error LNK1181: cannot open input file 'aio.lib'",
            "ld: /usr/local/cuda/lib64/libcufile.so: undefined reference to `dlopen'",
        ],
    ),
    Rule(
        [
            r"undefined reference to .(?:io_pgetevents|io_submit|cuFileDriverOpen)",
            r"test\.c:.*libaio\.h",
        ],
        causes=[],
        examples=[
            "test.c:(.text+0xe): undefined reference to `io_pgetevents'",
            "test.c:2:10: fatal error: libaio.h: No such file or directory",
        ],
    ),
    # torchvision works without its image decoders.
    Rule(
        [r"Failed to load image Python extension"],
        causes=[],
        examples=[
            "UserWarning: Failed to load image Python extension: 'image.so: undefined symbol: "
            "_ZN3c1017RegisterOperatorsD1Ev'"
        ],
    ),
    # torchaudio tries several versions of FFmpeg, and has another message for finding none.
    Rule(
        [r"FFmpeg extension is not available"],
        causes=[],
        examples=["RuntimeError: FFmpeg extension is not available."],
    ),
    # TensorFlow, which many programs import for their plots, looks for a GPU of its own.
    Rule(
        [r"dso_loader\.cc", r"\bdlerror:", r"failed call to cuInit"],
        causes=[],
        examples=[
            "W dso_loader.cc:64] libnvinfer.so.7: cannot open shared object file",
            "dlerror: libcudart.so.11.0: cannot open shared object file",
            "E cuda_driver.cc:271] failed call to cuInit: no CUDA-capable device is detected",
        ],
    ),
    Rule(
        [r"cudart_stub\.cc", r"\bNCCL INFO\b"],
        causes=[],
        examples=[
            "I cudart_stub.cc:28] Could not find cuda drivers on your machine",
            "node:1:1 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
        ],
    ),
    # JAX tries each of its back ends in turn.
    Rule(
        [r"Unable to initialize backend '(?:tpu|rocm|plugin)"],
        causes=[],
        examples=["Unable to initialize backend 'tpu': libtpu.so: cannot open shared object file"],
    ),
    # Programs that list which of their optional back ends there are.
    Rule(
        [
            r"\bINFO\b.*(?:Failed to|Could not|Unable to) (?:import|load)\b",
            r"['\"]available['\"]: False",
        ],
        causes=[],
        examples=[
            "INFO [platform.py:9] Failed to load the back end: No module named 'ops._C'",
            "backend cuda: {'available': False, 'reason': \"cannot import name '_C' from 'ops'\"}",
        ],
    ),
    # Programs that describe a failure in case it comes.
    Rule(
        [r"\b(?:may|might|could) cause (?:errors|invalid device)", r"If you (?:see|get|encounter)"],
        causes=[],
        examples=[
            "This may cause invalid device function errors",
            'If you see "no kernel image is available", build again',
        ],
    ),
    Rule(
        [r"but since the APIs are compatible"],
        causes=[],
        examples=[
            "Installed CUDA version 11.8 does not match the version torch was compiled with 11.7 "
            "but since the APIs are compatible, accepting this combination"
        ],
    ),
    Rule(
        [r"dependency resolver does not currently"],
        causes=[],
        examples=["ERROR: pip's dependency resolver does not currently take into account all"],
    ),
)
