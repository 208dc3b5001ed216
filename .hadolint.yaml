failure-threshold: style
ignored:
  - DL3008 # The base is an argument, so the versions of its packages cannot be pinned.
