"""The exceptions that a program can catch."""


class GridkitError(RuntimeError):
    """gridkit cannot be built, loaded or run on this machine."""


class KernelArgumentError(ValueError):
    """A kernel has refused its arguments. The message is what it expected."""


class CudaError(GridkitError):
    """A CUDA call or a launch failed. `code` is the CUDA runtime's error number."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code
