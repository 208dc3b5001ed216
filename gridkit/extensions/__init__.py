"""Builds, judges and installs the extensions of other projects."""
