"""How a build ends that must not be installed."""

from gridkit.base.findings import FindingError


def verdict(headline: str, error: FindingError, *notes: str) -> SystemExit:
    """pip prints its text, and no traceback."""
    lines = [line for text in (str(error), *notes) for line in text.splitlines()]
    return SystemExit("\n  ".join([f"\ngridkit: {headline}, so nothing was installed.", *lines]))
