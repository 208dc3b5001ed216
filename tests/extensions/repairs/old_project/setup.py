from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="softclip",
    version="1",
    packages=["softclip"],
    ext_modules=[CppExtension("softclip._C", ["ops.cpp"], extra_compile_args=["-O0", "-g0"])],
    cmdclass={"build_ext": BuildExtension},
)
