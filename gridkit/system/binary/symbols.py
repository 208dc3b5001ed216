"""Which libraries and symbols are torch's."""

import re

TORCH_LIBRARY = re.compile(r"lib(torch|c10|caffe2|shm)(_\w+)?\.so")
TORCH_CUDA_LIBRARY = re.compile(r"lib(torch|c10)_cuda\w*\.so")

# The name itself must be in a namespace of torch: a parameter of type at::Tensor is not enough.
# In a mangled name each word follows its length, so at:: is 2at.
_NAMESPACES = "2at|3c10|4c10d|5torch|6caffe2|8pybind116detail11type_casterIN2at"
TORCH_SYMBOL = re.compile(
    rf"""
      _Z (T[VIST] | GV | Thn\d+_)?   # C++: perhaps a vtable, type information, a guard or a thunk
      Z? N [KVRO]* ({_NAMESPACES})   # of a nested name, with its qualifiers
    | aoti_torch_ | torch_           # the C interface
    | (_Z\d+)? THP                   # the Python bindings
    """,
    re.VERBOSE,
)
