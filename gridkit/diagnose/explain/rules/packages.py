"""Packages that do not belong together."""

from gridkit.base.findings import Code
from gridkit.diagnose import causes
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.names import KERNEL_PACKAGES, is_compiled
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import BUILD_AGAIN, REBUILD, worded

_ONE_RELEASE = (
    "Uninstall torch, torchvision and torchaudio, and install them in one pip command from one "
    "index, so that they match."
)

RULES = (
    Rule(
        [rf"Error: No module named '(?P<module>(?P<package>{KERNEL_PACKAGES})\.[\w.]+)'"],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "the installed {package} has no {module}: the code is for another version.",
                "Install the version that the project names. See also that no folder named "
                "{package} hides it.",
            )
        ],
        examples=["ModuleNotFoundError: No module named 'mamba_ssm.modules.mamba2'"],
        accept=lambda values: not is_compiled(values["module"].partition(".")[2]),
        says=Says.SYMPTOM,
    ),
    Rule(
        [
            r"operator torchvision::\w+ does not exist",
            r"No such operator torch(?:vision|audio)::",
            r"Couldn't load custom C\+\+ ops",
            r"partially initialized module 'torch(?:vision|audio)' has no attribute",
            r"'_OpNamespace' (?:'torchvision' )?object has no attribute 'nms'",
            r"Could not find the operator torchvision::",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "torchvision or torchaudio is not the release that goes with this torch.",
                _ONE_RELEASE,
                ("torch",),
            ),
            Cause(
                Code.TORCH_ABI,
                "its binary did not load, as it belongs to another torch.",
                "`gridkit doctor torchvision` says why. For a torch from a vendor or from source, "
                "as on a Jetson, build the package from source against it.",
                on_windows=_ONE_RELEASE,
            ),
        ],
        examples=[
            ("RuntimeError: operator torchvision::nms does not exist", "one pip command"),
            "RuntimeError: No such operator torchvision::nms",
            "ValueError: Could not find the operator torchvision::nms. Please make sure you have",
            "RuntimeError: Couldn't load custom C++ ops. This can happen if your PyTorch and",
            "AttributeError: partially initialized module 'torchvision' has no attribute "
            "'extension'",
            "AttributeError: '_OpNamespace' object has no attribute 'nms'",
        ],
    ),
    Rule(
        [
            r"compiled using NumPy 1\.x",
            r"numpy\.\w+ size changed, may indicate",
            r"_ARRAY_API not found",
            r"numpy\.core\.multiarray failed to import",
            r"compiled against API version 0x",
            r"Error: Numpy is not available",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "a binary was built for another version of NumPy. Most often NumPy 2 came to "
                "packages built for NumPy 1.",
                'pip install "numpy<2", or upgrade or rebuild the package that fails. If NumPy is '
                "older than 1.26, upgrade it instead.",
            )
        ],
        examples=[
            "A module that was compiled using NumPy 1.x cannot be run in",
            (
                "ValueError: numpy.dtype size changed, may indicate binary incompatibility.",
                "numpy<2",
            ),
            "AttributeError: _ARRAY_API not found",
            "ImportError: numpy.core.multiarray failed to import",
            "RuntimeError: module compiled against API version 0x10 but this version of numpy is "
            "0xf",
            "RuntimeError: Numpy is not available",
        ],
        harmless=["RuntimeWarning: numpy.ufunc size changed, may indicate binary incompatibility"],
    ),
    Rule(
        [r"module 'numpy' has no attribute '(?:int|float|bool|object|long)'"],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "the code was written for NumPy before 1.24.",
                'Write int for np.int, and so on, or: pip install "numpy<1.24"',
            )
        ],
        examples=["AttributeError: module 'numpy' has no attribute 'int'."],
    ),
    Rule(
        [
            r"cannot import name 'packaging' from 'pkg_resources'",
            r"No module named 'pkg_resources'",
            r"module '(?:setuptools\._)?distutils' has no attribute 'version'",
            r"No module named 'distutils\.msvccompiler'",
            r"module 'pkgutil' has no attribute 'ImpImporter'",
            r"TypeError: .*unexpected keyword argument 'dry_run'",
            r"canonicalize_version\(\) got an unexpected keyword",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "setuptools does not go with this torch, package, Python or `packaging`.",
                'pip install --upgrade "setuptools<70" packaging, and build with '
                "--no-build-isolation. torch 1.10 and older need setuptools 59.5.0.",
            )
        ],
        examples=[
            "ImportError: cannot import name 'packaging' from 'pkg_resources'",
            "ModuleNotFoundError: No module named 'pkg_resources'",
            "AttributeError: module 'distutils' has no attribute 'version'",
            "ModuleNotFoundError: No module named 'distutils.msvccompiler'",
            "AttributeError: module 'pkgutil' has no attribute 'ImpImporter'.",
            "TypeError: spawn() got an unexpected keyword argument 'dry_run'",
            "TypeError: canonicalize_version() got an unexpected keyword argument",
        ],
    ),
    Rule(
        [
            r"(?:version \(\d+\.\S+\)|library version) does not match (?!.*(?:CUDA|Torch))",
            r"install the same version of both",
            r"Error: .*(?:\(\d\S*\).*|package) version mismatch",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "two packages that are released together are of different versions.",
                "Install both at one version, from the project's own index if PyPI lacks it, or "
                "uninstall the companion if it is optional.",
            )
        ],
        examples=[
            "RuntimeError: ops-cubin version (0.6.8) does not match ops version (0.6.10).",
            "RuntimeError: Please install the same version of both packages.",
            "RuntimeError: ops-cubin (0.6.8) != ops (0.6.10) version mismatch",
        ],
        harmless=["ValueError: checkpoint version does not match the model version"],
    ),
    Rule(
        [
            r"is used but incompatible",
            r"Error: Requires [\w-]+ version >",
            r"Error: .* is required for a normal functioning of this module",
            r"Error: .*\brequires (?:py)?torch (?:version )?(?:>=|==|<)",
            r"Cannot find .* library at .*pytorch_\d",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "one package does not support the installed version of another.",
                "Install a version in the range that the message or the project names, or the "
                "release of the first package that supports yours.",
            )
        ],
        examples=[
            "AssertionError: MMCV==1.3.13 is used but incompatible. Please install mmcv>=1.4.8",
            "ImportError: Requires Flash-Attention version >=2.7.1,<=2.7.4 but got 2.8.0.",
            "ImportError: tokenizers>=0.14 is required for a normal functioning of this module",
            "RuntimeError: this package requires torch>=2.1",
            "Cannot find DGL C++ graphbolt library at graphbolt/libgraphbolt_pytorch_2.5.1.so",
        ],
    ),
    Rule(
        [
            r"infer_schema\(func\): .*unsupported type",
            r"Legacy autograd function with non-static",
            r"No module named '(?:torch\._six|spconv\.pytorch"
            r"|torchvision\.transforms\.functional_tensor"
            r"|mmcv\.(?:runner|parallel))'",
            r"Error: cannot import name '\w+' from '(?:torch|torchvision|mmcv)(?:\.(?!_C)[\w.]+)?'",
            r"Error: module '(?:torch|torchaudio|cupy|numba|spconv|cutlass)(?:\.(?!_C)[\w.]+)?' "
            r"has no attribute",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "the code was written for another version of torch, or of the package that the "
                "line names.",
                "Install the version that the project names, or a release of the project for "
                "yours.",
                ("torch",),
            )
        ],
        examples=[
            "ModuleNotFoundError: No module named 'torch._six'",
            "ValueError: infer_schema(func): Parameter size has unsupported type list[int].",
            "RuntimeError: Legacy autograd function with non-static forward method is deprecated.",
            "ImportError: cannot import name 'Config' from 'mmcv' (mmcv/__init__.py)",
            "AttributeError: module 'torch.library' has no attribute 'register_fake'",
        ],
    ),
    Rule(
        [
            r"generic_type: (?:cannot initialize type|type \"\w+\" is already registered)",
            r"Only a single TORCH_LIBRARY can be used",
            r"type not registered yet",
            r"same name and overload name multiple times",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "two binaries that share C++ types are of different versions, or one is installed "
                "twice.",
                "Uninstall every variant of the package and of its companions, such as spconv and "
                "cumm with and without -cu..., and install one matching set.",
            )
        ],
        examples=[
            'ImportError: generic_type: cannot initialize type "GemmAlgoDesp": an object with',
            "Tried to register an operator with the same name and overload name multiple times.",
            "Only a single TORCH_LIBRARY can be used to register the namespace ops",
            "ImportError: arg(): could not convert default argument into a Python object (type "
            "not registered yet?)",
        ],
    ),
    Rule(
        [
            r"\(\): incompatible function arguments",
            r"module '[\w.]*(?:_cuda|\._C|_ext|_backend|_kernels?)' has no attribute",
            r"Error: \w+ miss in module",
            r"cannot import name '\w+' from '[\w.]+' \(\S+\.(?:so|pyd)\)",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "the Python code and the compiled module are of different versions, or of "
                "different "
                "forks. Otherwise the call's own arguments are wrong.",
                "Uninstall the package, and install the version or the fork that the project "
                f"names. In a checkout, {REBUILD}",
                cure=BUILD_AGAIN,
            )
        ],
        examples=[
            "TypeError: causal_conv1d_fwd(): incompatible function arguments. The following",
            "AttributeError: module 'gsplat_cuda' has no attribute 'fully_fused_projection_fwd'",
            "AssertionError: ball_query_forward miss in module _ext",
            "ImportError: cannot import name 'rope' from 'ops.common' (/env/ops/common.abi3.so)",
        ],
    ),
    Rule(
        [
            r"is not a supported wheel on this platform",
            r"Python version mismatch: module was compiled for",
            r"wrong ELF class",
            r"but is an incompatible architecture",
            r"Module use of python\d+\.dll conflicts",
            r"wheel is compatible with .* but you're (?:on|using)",
            r"undefined symbol: (?-i:_?Py[A-Z_])\w+",
        ],
        [worded(causes.OTHER_PYTHON)],
        examples=[
            "ERROR: ops-1.0-cp310-cp310-win_amd64.whl is not a supported wheel on this platform.",
            "ImportError: Python version mismatch: module was compiled for Python 3.8, but the",
            "ImportError: _C.so: wrong ELF class: ELFCLASS32",
            "ImportError: dlopen(_C.so): (mach-o file, but is an incompatible architecture",
            "ImportError: Module use of python310.dll conflicts with this version of Python.",
            "hint: The wheel is compatible with CPython 3.10 (`cp310`), but you're using 3.12",
            "ImportError: _C.so: undefined symbol: _Py_ZeroStruct",
        ],
    ),
)
