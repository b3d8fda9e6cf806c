"""Writing a file that others may be reading."""

import contextlib
import os
import threading
from pathlib import Path


def write_whole(path: Path, data: bytes, durable: bool = True) -> None:
    """A reader sees all of the old file or all of the new one. If it is `durable`, so it does after a power cut."""
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
