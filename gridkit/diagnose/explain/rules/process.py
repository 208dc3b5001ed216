"""Builds that fail around the compiler: memory, disks and permissions."""

from gridkit.base.findings import Code
from gridkit.base.limits import SIGNS_OF_A_KILL
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import Rule
from gridkit.diagnose.explain.rules.common import WITHOUT_A_GPU, in_package_build, may_be_compiling

CANNOT_WRITE = Cause(
    Code.BUILD_PROCESS,
    "the build cannot read, write or move its files.",
    "Use an environment and a copy of the source that are your own. Point "
    "TORCH_EXTENSIONS_DIR at a writable folder, and TMPDIR at the disk of pip's cache.",
)


RULES = (
    Rule(
        [
            r"Detected \d+ oom.kill event",
            r"line \d+: \d+ Killed ",
            *SIGNS_OF_A_KILL,
            r"error C1060",
        ],
        [
            Cause(
                Code.BUILD_PROCESS,
                "a process was killed, most likely for lack of memory.",
                "For a build, set MAX_JOBS=1 or 2 and list fewer architectures, or ask for more "
                "memory. WSL and Docker Desktop have limits of their own.",
            )
        ],
        examples=[
            ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.batch.", "memory"),
            "run.sh: line 3: 4120 Killed     python setup.py install",
            ("c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS"),
            "g++: internal compiler error: Killed (program cc1plus)",
            "Killed",
            "nvcc error   : 'cicc' died due to signal 9 (Kill signal)",
            "did not complete successfully: exit code: 137",
            "FAILED: [code=137] k.o",
            "virtual memory exhausted: Cannot allocate memory",
            "cc1plus: out of memory allocating 65536 bytes",
            "LLVM ERROR: out of memory",
            "k.cpp(9): fatal error C1060: compiler is out of heap space",
        ],
    ),
    Rule(
        [r"No space left on device", r"Disk quota exceeded"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "a disk is full.",
                "Free space, or point TMPDIR and the caches at a larger disk.",
            )
        ],
        examples=[
            (
                "k.cu:9:1: fatal error: error writing to /tmp/cc.s: No space left on device",
                "TMPDIR",
            ),
            "OSError: [Errno 122] Disk quota exceeded",
        ],
        harmless=['File "train.py", line 3\nOSError: [Errno 28] No space left on device'],
        applies=may_be_compiling,
    ),
    Rule(
        [
            r"Permission denied: '[^']*(?:(?:site|dist)-packages|\.cache(?!/huggingface)|build)",
            r"Read-only file system: '",
            r"error: could not create '.*(?:Permission denied|Access is denied)",
            r"can't create or remove files in install directory",
            r"Invalid cross-device link",
        ],
        [CANNOT_WRITE],
        examples=[
            "PermissionError: [Errno 13] Permission denied: '/src/ops/build'",
            "OSError: [Errno 30] Read-only file system: '/root/.cache'",
            "error: could not create 'ops.egg-info': Permission denied",
            "error: can't create or remove files in install directory",
            "error: [Errno 18] Invalid cross-device link: 'a.whl' -> '/cache/a.whl'",
        ],
        applies=may_be_compiling,
    ),
    Rule(
        [r"No such file or directory: '[^']*/lock'"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the folder of a just-in-time build does not exist, or another process removed it.",
                "Create the folder that the line names, and let one process build first.",
            )
        ],
        examples=["FileNotFoundError: [Errno 2] No such file or directory: '/src/build/lock'"],
    ),
    Rule(
        [r"missing and no known rule to make it"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "ninja does not find a source file. It is missing, or its path has spaces or "
                "characters beyond ASCII, or has changed since an earlier build.",
                "Check that the file is there, and run `git submodule update --init --recursive`. "
                "Else move the project and its environment to a plain path, and delete the build "
                "folder.",
            )
        ],
        examples=["ninja: error: 'op.cpp', needed by 'op.o', missing and no known rule to make it"],
    ),
    Rule(
        [
            r"\.o: No such file or directory",
            r"cannot open input file '[^']*\.obj'",
            r"^1\.\d+\.\d+\.git\.kitware",
        ],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the link lacks an object that was never compiled. That happens once ['ninja', "
                "'-v'] in torch's cpp_extension.py has been changed to --version, as is often "
                "advised. It only hides the real error.",
                "Undo that change, or reinstall torch. Then delete the build folder, build again "
                "and read the first error.",
            )
        ],
        examples=[
            "g++: error: build/temp/bindings.o: No such file or directory",
            "LINK : fatal error LNK1181: cannot open input file 'build\\k.obj'",
            "1.11.1.git.kitware.jobserver-1",
        ],
        fallback=True,
    ),
    Rule(
        [
            r"(?:Error|Exception): .*(?:CUDA|GPU) (?:is )?not availab",
            r"(?:Error|Exception): .*(?:CUDA|GPU) (?:is )?required",
            r"(?:Error|Exception): .*requires (?:CUDA(?!\s*[\d>=v])|a GPU)",
            r"(?:Error|Exception): .*needs (?:CUDA(?!\s*[\d>=v])|a GPU)",
        ],
        [
            Cause(
                Code.BUILD_PROCESS,
                "setup.py refuses to build where it sees no GPU or no CUDA.",
                "Build on a machine with a GPU, with a CUDA build of torch and CUDA_HOME set, or "
                "take that check out of setup.py.",
                cure=WITHOUT_A_GPU,
            )
        ],
        examples=[
            'File "setup.py", line 47\nNotImplementedError: Cuda is not availabel',
            'File "setup.py", line 47\nRuntimeError: a GPU is required',
            'File "setup.py", line 47\nRuntimeError: this requires CUDA',
            'File "setup.py", line 47\nRuntimeError: this needs a GPU',
        ],
        applies=in_package_build,
        fallback=True,
    ),
)
