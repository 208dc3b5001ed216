"""The choices made through install()."""

libraries: set[str] = set()
named: set[str] = set()  # Those of the libraries that were asked for by name.
minkowski_version = "0.5"
spconv_version = "2"
torchsparse_version: str | None = None
duplicates: str | None = None
