"""Which names are those of compiled modules, and of packages that hold kernels."""

import re
import sys

# How compiled modules are named, by custom.
_COMPILED_NAME = re.compile(
    r"""_(?!init|version|util|base|path)\w+ | csrc | C | \w*_C(?:_\w+)? | MSDA
      | lib(?!rosa|cst|tmux)[a-z]{4,}
      | (?i: (?:\w+_)? (?:cuda|ext|cpp|cu|cc|gpu|cpu|kernels?|plugin|backends?|cython|bindings) \d*
           | (?:cuda|fused|cython|cpu|gpu)\w*
           | \w+(?:_cuda_\w+|cuda|_ops?|_ops_torch|_lib|_c|_extensions?|Backend|_sm\d+))""",
    re.VERBOSE,
)
# Compiled packages that projects import and, as pip cannot simply install them, do not require.
_BUILT_APART = (
    r"apex|awq\w*|causal.conv1d|chamfer\w*|correlation\w*|DCN\w*|detectron2|emd\w*|diff_\w*rast\w*"
    r"|dropout_layer_norm|flash.attn\w*|\w*(?:grid|sh|freq|hash)encoder|kaolin|mamba.ssm"
    r"|MinkowskiEngine|MultiScaleDeformableAttention|nvdiffrast|point(?:net2|ops)\w*|pytorch3d"
    r"|\w*raymarching|\w*_rasterizer|rotary_emb|sageatt\w+|selective_scan\w*|simple_knn|spconv"
    r"|tinycudann|torch.(?:scatter|sparse|cluster|spline.conv)|torchsparse|natten|lietorch|pyg.lib"
    r"|deep_(?:ep|gemm)|flash_mla|grouped_gemm|transformer.engine\w*|nunchaku|cumesh|torchmcubes"
    r"|(?:neural|soft)_renderer|\w+_(?:rasterization|correlation_sampler|knn|nms)|curope"
)
# A regular expression. Their Python code and their callers go out of step often.
KERNEL_PACKAGES = (
    rf"{_BUILT_APART}|triton|xformers|bitsandbytes|flashinfer|sgl.kernel|cupy|numba|cumm|mmcv"
    r"|gsplat|nerfacc|torchao|tilelang|cutlass|tvm.ffi|fbgemm.gpu|cuequivariance\w*|liger.kernel"
    r"|exllama\w*|auto.gptq|torchcodec|fla|dgl|k2"
)


def is_compiled(module: str) -> bool:
    parts = module.strip(".").split(".")
    if parts[0] in {"torch", "numpy", *sys.stdlib_module_names}:
        return False
    is_named_so = any(map(_COMPILED_NAME.fullmatch, parts[1:] or parts))
    return is_named_so or any(re.fullmatch(_BUILT_APART, part, re.IGNORECASE) for part in parts)
