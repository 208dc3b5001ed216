"""Names the causes in a build log, a traceback or a pasted report."""
