"""PoCL 3 spends a quarter of a second of each build on its header's many declarations, which is most of a small one.

So the suite gives it the same header without the functions that the kernel does not name. Kernels, and how they
are optimised, are as a user's.
"""

import functools
import importlib.util
import re
from pathlib import Path

from gridwork.runtime.opencl.devices import Processor

_DECLARATION = re.compile(r"^[^#;\n]*\b__ovld\b[^#;(]*?(\w+)\s*\([^#;]*;", re.MULTILINE)


@functools.cache
def _pieces():
    """The header's text, each piece with the name of the function that it declares, or with None."""
    package = importlib.util.find_spec("pocl_binary_distribution")
    path = next(Path(package.origin).parent.rglob("opencl-c.h"))
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", path.read_text(), flags=re.DOTALL).replace("_OPENCL_H_", "GW_SHORT_HEADER")
    text = text.replace('"opencl-c-base.h"', f'"{path.with_name("opencl-c-base.h")}"')
    pieces, end = [], 0
    for found in _DECLARATION.finditer(text):
        pieces += [(None, text[end : found.start()].strip()), (found[1], found[0])]
        end = found.end()
    return [piece for piece in (*pieces, (None, text[end:])) if piece[1]]


def header_for(source):
    names = {None, *re.findall(r"\w+", source)}
    return "".join(f"{text}\n" for name, text in _pieces() if name in names)


def shorten_in_builds():
    build = Processor.build

    def with_short_header(self, source, more_options=()):
        if "PoCL 3.0" in self.handle.platform.version and importlib.util.find_spec("pocl_binary_distribution"):
            source, more_options = f"{header_for(source)}#line 1\n{source}", [*more_options, "-D_OPENCL_H_"]
        return build(self, source, more_options)

    Processor.build = with_short_header
