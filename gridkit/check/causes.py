"""What can be wrong with a call. Each has trials of its own, and at most one finding."""

from gridkit.base.findings import Word


class Cause(Word):
    CALL = "call"  # It fails as the program made it.
    UNWRITTEN = "unwritten"
    RACE = "race"
    NOT_FINITE = "not_finite"
    INPUT_STRIDES = "input_strides"
    GRADIENT_STRIDES = "gradient_strides"
    STREAM = "stream"
    DEVICE = "device"
    DTYPE = "dtype"
    EMPTY = "empty"
    BACKWARD = "backward"


SKIPPABLE = [cause for cause in Cause if cause is not Cause.CALL]
