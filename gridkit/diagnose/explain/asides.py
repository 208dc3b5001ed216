"""What a fix must add for the tool or the project that a log shows."""

from collections.abc import Iterator

from gridkit.base.findings import Code, Finding
from gridkit.diagnose.causes import Values

# A project's folder in a path, and the setting that it reads in place of TORCH_CUDA_ARCH_LIST.
ARCH_VARIABLES = {
    "tinycudann": "TCNN_CUDA_ARCHITECTURES=86",
    "tiny-cuda-nn": "TCNN_CUDA_ARCHITECTURES=86",
    "cumm": "CUMM_CUDA_ARCH_LIST=8.6",
    "natten": "NATTEN_CUDA_ARCH=8.6",
    "flash_attn": "FLASH_ATTN_CUDA_ARCHS=80",
    "flashinfer": "FLASHINFER_CUDA_ARCH_LIST=8.6",
    "transformer_engine": "NVTE_CUDA_ARCHS=86",
}
_ABOUT_THE_LIST = {Code.ARCH_REQUEST, Code.ARCH_MISSING, Code.TOOLKIT_CANNOT_TARGET}
_ABOUT_TORCH = {Code.CUDA_VERSION_MISMATCH, Code.TORCH_ABI, Code.CPU_ONLY_BUILD}


def _own_variable(values: Values) -> Iterator[str]:
    if "arch_variable" in values:
        yield f"This project has a variable of its own for the list: {values['arch_variable']}."
    elif project := values.get("arch_project", "").lower():
        yield f"{project} takes its list from another variable, as in {ARCH_VARIABLES[project]}."


def for_finding(finding: Finding, values: Values) -> Iterator[str]:
    # Only a fix that is about the list of a build, and not about Triton's or torch's own code.
    is_about_list = "TORCH_CUDA_ARCH_LIST" in finding.fix or "nvcc --list" in finding.fix
    if finding.code in _ABOUT_THE_LIST and is_about_list:
        yield from _own_variable(values)
    if finding.code in _ABOUT_TORCH and "isolated_torch" in values:
        yield "This build fetched a torch of its own. To use yours, add --no-build-isolation."
    if "uv" in values and (finding.code == Code.BUILD_PROCESS and "isolation" in finding.fix):
        yield (
            "For `uv sync`, list the package in no-build-isolation-package under [tool.uv], and "
            "what its build needs among the project's dependencies."
        )
