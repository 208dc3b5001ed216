"""What gridkit does inside another project's build, which is a process of its own.

`request.variables` puts `_startup/sitecustomize.py` on that process's path, and that calls
`gridkit.extensions.hook.patches.install`. Nothing happens there until the project imports torch.
"""
