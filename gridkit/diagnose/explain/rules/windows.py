"""Failures that only Windows has: of MSVC, its linker, and loading a DLL."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import InWarnings, Rule, Says
from gridkit.diagnose.explain.rules.common import DEVELOPER_PROMPT, REBUILD, in_package_build

_NO_MSVC = Cause(
    Code.HOST_TOOLCHAIN,
    "MSVC's compiler, cl.exe, was not found, or its environment is not set up.",
    DEVELOPER_PROMPT,
)
# Windows translates its messages. These are "procedure" in the languages most often seen.
_PROCEDURE = "(?:proc[eé]d|proceso|Prozedur|program|yordam|程序|プロシージャ|프로시저|процедур)"
_MATCHING_BUILD = (
    "Install the wheel that was built for exactly your torch, CUDA and Python. Or, with the "
    f"toolkit of torch's CUDA version, {REBUILD}"
)
_DLL_MISSING = Cause(
    Code.SYSTEM_LIBRARY,
    "a DLL that the binary needs was not found. Most often it was built for another CUDA or torch, "
    "or torch is a CPU build.",
    f"Import torch first. If torch.version.cuda is None, install a CUDA build of it. "
    f"{_MATCHING_BUILD} If torch itself fails, "
    "install Microsoft's Visual C++ Redistributable. Python ignores PATH for DLLs: name other "
    "folders with os.add_dll_directory.",
    ("torch", "torch_cuda"),
)

BUILDING = (
    Rule(
        [
            r"unsupported Microsoft Visual Studio version",
            r"STL100\d: Unexpected compiler version",
            r"Host compiler targets unsupported OS",
            r"Microsoft Visual Studio\\.*\\include\\\w+(?:\.h)?\(\d+\): error:",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "this nvcc does not go with this version of MSVC.",
                "Use a newer CUDA Toolkit: Visual Studio 2022 from 17.10 on needs CUDA 12.4. Or "
                "add "
                "an older MSVC toolset in the Visual Studio Installer, and choose it, as with: "
                "vcvars64.bat -vcvars_ver=14.29",
                ("nvcc",),
            )
        ],
        examples=[
            "host_config.h(164): fatal error C1189: #error:  -- unsupported Microsoft Visual "
            "Studio version!",
            'error: static assertion failed with "error STL1002: Unexpected compiler version',
            "nvcc fatal   : Host compiler targets unsupported OS.",
            r"C:\Microsoft Visual Studio\2022\VC\include\vcruntime.h(197): error: invalid "
            "redeclaration",
        ],
    ),
    Rule(
        [
            r"Microsoft Visual C\+\+ [\d.]+ (?:or greater )?is required",
            r"Cannot find compiler 'cl\.exe'",
            r"'where', 'cl'\]' returned non-zero",
            r"command 'cl(?:\.exe)?' failed: (?:None|No such)",
            r"'cl(?:\.exe)?' is not recognized",
            r"Could not (?:find|locate) (?:MSVC|a supported Microsoft Visual C|any instance of "
            r"Visual)",
            r"Unable to find (?:vcvarsall|a compatible Visual Studio)",
            r"DISTUTILS_USE_SDK is not set",
            r"Compiler: cl is not found",
            r"CreateProcess failed: ",
            r"link: extra operand",
            r"Could not set up the environment for Microsoft",
            r"Microsoft Visual Studio configuration file",
            r"'nmake' '-\?'",
        ],
        [_NO_MSVC],
        examples=[
            "error: Microsoft Visual C++ 14.0 or greater is required.",
            "nvcc fatal   : Cannot find compiler 'cl.exe' in PATH",
            "CalledProcessError: Command '['where', 'cl']' returned non-zero exit status 1.",
            "error: command 'cl.exe' failed: None",
            "'cl' is not recognized as an internal or external command",
            "RuntimeError: Could not find MSVC/GCC/CLANG installation on this computer.",
            "error: Unable to find vcvarsall.bat",
            "UserWarning: It seems that the VC environment is activated but DISTUTILS_USE_SDK is "
            "not set.",
            "/usr/bin/link: extra operand '/LTCG'",
            "nvcc fatal   : Could not set up the environment for Microsoft Visual Studio",
            "nvcc fatal   : Microsoft Visual Studio configuration file 'vcvars64.bat' could not",
            "RuntimeError: Compiler: cl is not found.",
            "CreateProcess failed: The system cannot find the file specified.",
            "'nmake' '-?'",
        ],
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [r"Error checking compiler version for cl"],
        [_NO_MSVC],
        examples=["UserWarning: Error checking compiler version for cl: [WinError 2]"],
        harmless=[
            "UserWarning: Error checking compiler version for cl: [WinError 2]\n"
            "Successfully installed ops-1.0"
        ],
        says=Says.HINT,
    ),
    Rule(
        [r"^error: \[WinError 2\]"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "the build could not start a program: nvcc under CUDA_HOME, cl.exe or ninja.",
                f"Set CUDA_HOME to the one folder that holds bin\\nvcc.exe. {DEVELOPER_PROMPT}",
            )
        ],
        examples=["running build_ext\nerror: [WinError 2] The system cannot find the file"],
        applies=in_package_build,
    ),
    Rule(
        [
            r"C1083.*['\"\s](?:stddef|stdio|io|corecrt|crtdefs|basetsd|windows|assert|math|float"
            r"|stdlib|limits|malloc|string)\.h",
            r"LNK1104.*\b(?:kernel32|ucrt|msvcrt|msvcprt|libcmt|uuid)\.lib",
            r"LNK1158",
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "a file of the Windows SDK is missing, or the prompt does not know its folders.",
                f"Add the Windows SDK in the Visual Studio Installer. {DEVELOPER_PROMPT}",
            )
        ],
        examples=[
            "cstddef(11): fatal error C1083: Cannot open include file: 'stddef.h': No such file",
            "LINK : fatal error LNK1104: cannot open file 'kernel32.lib'",
            "LINK : fatal error LNK1158: cannot run 'rc.exe'",
        ],
    ),
    Rule(
        [r"error LNK1112", r"error LNK1000", r"error C1001"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "MSVC crashed, or its 32-bit tools were used.",
                f"Update Visual Studio, and delete the build folder. {DEVELOPER_PROMPT}",
            )
        ],
        examples=[
            "k.obj : fatal error LNK1112: module machine type 'x86' conflicts with target",
            "bias_act.o : fatal error LNK1000: Internal error during IMAGE::Pass1",
            "k.cpp(4): fatal error C1001: An internal error has occurred in the compiler.",
        ],
    ),
    Rule(
        [r"with traditional preprocessor is used"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "from CUDA 13.2 on, its headers refuse MSVC's traditional preprocessor.",
                "Build again after: set CL=/Zc:preprocessor",
            )
        ],
        examples=["fatal error C1189: #error: MSVC/cl.exe with traditional preprocessor is used."],
    ),
    Rule(
        [r"No CUDA toolset found"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "Visual Studio lacks CUDA's integration.",
                "Copy the files in the toolkit's "
                "extras\\visual_studio_integration\\MSBuildExtensions "
                "to Visual Studio's MSBuild\\Microsoft\\VC\\v170\\BuildCustomizations.",
            )
        ],
        examples=["No CUDA toolset found."],
    ),
    Rule(
        [r"error LNK1(?:104|181).*?(?P<library>python\d+t?\.lib)"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the linker does not find {library}. A virtual or embedded Python has none.",
                "Copy the folder `libs` from a full Python of this version to beside python.exe, "
                "or add it to the variable LIB.",
            )
        ],
        examples=["LINK : fatal error LNK1104: cannot open file 'python310.lib'"],
    ),
    Rule(
        [r"error LNK1(?:104|181).*?(?P<library>[\w.-]+\.lib)\b"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the linker does not find {library}.",
                "Add its folder to the variable LIB: the toolkit's lib\\x64, or conda's "
                "Library\\lib. torch's CUDA libraries need a CUDA build of torch. For a library "
                "of Linux, such as m or stdc++, take it out of setup.py.",
            )
        ],
        examples=[
            ("LINK : fatal error LNK1181: cannot open input file 'cudart.lib'", "cudart.lib")
        ],
    ),
    Rule(
        [
            r"error LNK20(?:01|19).*(?:Tensor(?:Base)?::(?:mutable_|const_)?data(?:_ptr)?<long>"
            r"|@J@Tensor)"
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the source takes `long` for 64 bits, and on Windows it has 32.",
                "Replace long by int64_t in the source.",
            )
        ],
        examples=[
            'k.obj : error LNK2001: unresolved external symbol "public: long * __cdecl '
            'at::TensorBase::data_ptr<long>(void)const "'
        ],
    ),
    Rule(
        [
            r"error LNK20(?:01|19).*?\b(?:__imp_)?(?P<name>(?-i:cu(?:blas|sparse|solver|rand"
            r"|fft)))[A-Z]"
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "{name} is used and not linked. On Linux, torch brings it along.",
                "Add {name}.lib to the link: to `libraries` in setup.py, or to extra_ldflags.",
            )
        ],
        examples=["k.o : error LNK2019: unresolved external symbol cublasHgemm referenced in"],
    ),
    Rule(
        [r"error LNK20(?:01|19)"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the link lacks a definition: a source or a library is left out, or the source "
                "uses something that torch does not export on Windows.",
                "Delete the build folder, and add what defines the symbol to setup.py. Else take "
                "a later version of the project, or build it in WSL.",
            )
        ],
        examples=["k.obj : error LNK2019: unresolved external symbol launch"],
        fallback=True,
    ),
    Rule(
        [
            r"error D8021",
            r"A single input file is required for a non-link phase",
            r"C1083.*['\"\s](?:unistd|pthread|dlfcn|sys/\w+)\.h",
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the project uses a flag or a header that only Linux has.",
                "Take gcc's flags, such as -Wno-..., out of setup.py, and such includes out of the "
                "source. Or build it in WSL.",
            )
        ],
        examples=[
            "cl : Command line error D8021 : invalid numeric argument '/Wno-cpp'",
            "nvcc fatal   : A single input file is required for a non-link phase when an "
            "outputfile",
            "k.cpp(3): fatal error C1083: Cannot open include file: 'unistd.h': No such file",
        ],
    ),
    Rule(
        [
            r"WinError 206",
            r"Filename (?:too long|longer than 260)",
            r"C1083.*['\"]{2}: Invalid argument",
            r"C1083.*compiler generated file",
        ],
        [
            Cause(
                Code.BUILD_PROCESS,
                "a path is longer than Windows allows.",
                "Build in a short folder such as C:\\b, with TMP set to one too. For git: git "
                "config --global core.longpaths true",
            )
        ],
        examples=[
            "k.cpp : fatal error C1083: 无法打开编译器生成的文件: '': Invalid argument",
            "error: [WinError 206] The filename or extension is too long",
            "error: unable to create file csrc/a.cpp: Filename too long",
            "k.cpp : fatal error C1083: Cannot open compiler generated file: '': Invalid argument",
        ],
    ),
)

LOADING = (
    Rule(
        [
            rf"DLL load failed(?: while importing \w+)?:.*{_PROCEDURE}",
            r"WinError 127\b",
            r"procedure entry point",
            r"0xc0000139",
        ],
        [
            Cause(
                Code.TORCH_ABI,
                "a DLL lacks a function that the binary needs: it was built against another torch.",
                _MATCHING_BUILD,
                ("torch",),
            )
        ],
        examples=[
            "ImportError: DLL load failed while importing _C: The specified procedure could not",
            "ImportError: DLL load failed while importing _C: 找不到指定的程序。",
            "OSError: [WinError 127] The specified procedure could not be found",
            "The procedure entry point ?warn@c10@@YAXAEBVWarning@1@@Z could not be located",
            "Windows fatal exception: code 0xc0000139",
        ],
    ),
    Rule(
        [r"WinError 1455"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "Windows has too little virtual memory to load torch in every process.",
                "Enlarge the paging file, or use fewer workers.",
            )
        ],
        examples=["OSError: [WinError 1455] The paging file is too small for this operation"],
    ),
    Rule(
        [r"Could not find module '[^']*_ffmpeg\d"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "torchaudio does not find FFmpeg's DLLs. It tries several versions, and needs one.",
                "If it needs FFmpeg, install a shared build of version 6, and name its bin folder "
                "with os.add_dll_directory.",
            )
        ],
        examples=[r"FileNotFoundError: Could not find module 'C:\torio\lib\libtorio_ffmpeg6.pyd'"],
        says=Says.HINT,
    ),
    Rule(
        [
            r"DLL load failed",
            r"WinError (?:126|182|193|1114)\b",
            r"Could not find module '(?![^']*_ffmpeg\d)[^']*\.(?:pyd|dll)'",
            r"Could not (?:locate|load library) \w+\.dll",
            r"\.dll is not found or cannot be loaded",
        ],
        [_DLL_MISSING],
        examples=[
            "ImportError: DLL load failed while importing _C: The specified module could not",
            'OSError: [WinError 126] Error loading "fbgemm.dll" or one of its dependencies.',
            r"FileNotFoundError: Could not find module 'C:\lib\libtorchaudio.pyd' (or one of its",
            "Could not locate zlibwapi.dll. Please make sure it is in your library path!",
            "RuntimeError: Library cublas64_12.dll is not found or cannot be loaded",
        ],
    ),
)
