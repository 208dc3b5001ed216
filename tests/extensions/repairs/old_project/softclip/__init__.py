import torch  # noqa: F401

from softclip import _C  # noqa: F401
