from setuptools import setup
from torch.utils.cpp_extension import CUDAExtension

from gridkit.build import BuildExtension

setup(
    name="softclip",
    version="0.1.0",
    packages=["softclip"],
    ext_modules=[
        CUDAExtension(
            "softclip._C", ["softclip/csrc/softclip.cpp", "softclip/csrc/softclip_cuda.cu"]
        )
    ],
    cmdclass={"build_ext": BuildExtension.with_options(selftest="softclip.selftest:main")},
)
