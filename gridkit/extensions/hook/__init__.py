"""What gridkit does inside another project's build, which is a process of its own.

`request.variables` makes that process call `patches.install` as it starts.
Nothing happens there until the project imports torch.
"""
