"""`gridkit check`: keeps a program's calls of compiled extensions, and checks them apart from it.

`watch/` runs inside the program, and `replay/` in a fork afterwards. `call.py` is what passes
between them, and `pipeline.py` puts the steps together.
"""
