"""The choices made through install()."""

libraries: set[str] = set()
minkowski_version = "0.5"
duplicates: str | None = None
