"""C++ names in readable form."""

import sys
from collections.abc import Sequence

from gridkit.base import process

# In a child, as a crafted name can crash the demangler or expand without end.
_PROGRAM = """
import ctypes, os, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 27, 1 << 27))
demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
demangle.restype = ctypes.c_char_p
for name in map(os.fsencode, sys.argv[1:]):
    readable = demangle(name, None, None, None) or name
    quoted = ascii(readable[:2000].decode("latin-1"))
    print(quoted[1:-1])
"""
_SHORTER = {
    "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >": (
        "std::__cxx11::string"
    )
}


def demangle(names: Sequence[str]) -> list[str]:
    """A name that is not C++, or cannot be read, comes back as it is."""
    shortened = [name[:4000] for name in names]
    outcome = process.run([sys.executable, "-IS", "-c", _PROGRAM, *shortened], 3)
    lines = outcome.output.splitlines()
    readable = lines if outcome.ok and len(lines) == len(names) else list(names)
    for long, short in _SHORTER.items():
        readable = [line.replace(long, short) for line in readable]
    return [line if len(line) <= 300 else line[:297] + "..." for line in readable]
