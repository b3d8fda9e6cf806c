"""The name under which profilers and `compute-sanitizer` show a kernel."""

import re

# PTX's keywords start with a dot, but for these. The rest is what the driver, LLVM and gridwork name their own symbols.
_RESERVED = re.compile(r"|_|A7|WARP_SZ|function_name|inlined_at|vprintf|malloc|free|(\d|__|gridwork_).*")


def entry_name(python_name: str) -> str:
    """A kernel's symbol. PTX's names are ASCII, so another letter is spelt as its code point."""
    name = re.sub(r"\W+", "_", python_name.strip("<>"))
    name = "".join(letter if letter.isascii() else f"u{ord(letter):04x}" for letter in name)
    return f"kernel_{name}" if _RESERVED.fullmatch(name) else name
