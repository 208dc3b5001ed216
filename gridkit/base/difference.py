"""How far a result is from the expected one. The self-test and the checker both speak in these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    error: float
    tolerance: float
    worst: str = ""  # The worst element, in words.

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    @property
    def excess(self) -> float:
        """The error in units of the tolerance, by which differences are ranked."""
        return self.error / self.tolerance if self.tolerance else self.error
