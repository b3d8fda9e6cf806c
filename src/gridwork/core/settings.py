"""The environment variables that gridwork reads."""

import os
import sys
import time
from pathlib import Path

from gridwork.core.errors import LaunchError
from gridwork.core.target import SHARED_KIB

DEVICE_VARIABLE, LOG_VARIABLE = "GRIDWORK_DEVICE", "GRIDWORK_LOG"
IMPORTED_AT = time.time()


def default_device() -> str | None:
    return os.environ.get(DEVICE_VARIABLE, "").strip() or None


def launcher() -> str:
    """Whether launches may become machine code."""
    text = os.environ.get("GRIDWORK_LAUNCHER", "").strip() or "native"
    if text not in ("native", "python"):
        raise LaunchError(f"GRIDWORK_LAUNCHER must be native or python, not {text!r}.")
    return text


def warm_start() -> str:
    """Whether a cached kernel skips the frontend: "on", "off", or "check", which compiles it too and compares."""
    text = os.environ.get("GRIDWORK_WARM_START", "").strip() or "on"
    if text not in ("on", "off", "check"):
        raise LaunchError(f"GRIDWORK_WARM_START must be on, off or check, not {text!r}.")
    return text


def cache_folder() -> Path | None:
    """Where compiled code is kept, or None if this user has no home."""
    if chosen := os.environ.get("GRIDWORK_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME", "")
        base = base if os.path.isabs(base) else "~/.cache"  # The XDG specification says to ignore a relative path.
    base = os.path.expanduser(base)
    return None if base.startswith("~") else Path(base, "gridwork")


def config_file() -> Path | None:
    """The file to read in place of the nearest gridwork.toml."""
    named = os.environ.get("GRIDWORK_CONFIG", "").strip()
    return Path(os.path.expanduser(named)) if named else None


def cpu_threads() -> int:
    """How many threads run a CPU kernel."""
    if text := os.environ.get("GRIDWORK_CPU_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= 4096:
            raise LaunchError(f"GRIDWORK_CPU_THREADS must be a whole number from 1 to 4096, not {text!r}.")
        return int(text)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_model() -> str | None:
    """An LLVM processor name to compile for in place of this machine's, such as `x86-64-v3`."""
    return os.environ.get("GRIDWORK_CPU_MODEL", "").strip() or None


def cuda_capability() -> int | None:
    """An older architecture, such as 89, for GPUs to stand in for."""
    text = os.environ.get("GRIDWORK_CUDA_ARCH", "").strip()
    known = {f"sm_{number}": number for number in SHARED_KIB}
    if text and text not in known:
        raise LaunchError(f"GRIDWORK_CUDA_ARCH must be one of {', '.join(known)}, not {text!r}.")
    return known.get(text)


def logs(topic: str) -> bool:
    return topic in os.environ.get(LOG_VARIABLE, "").replace(",", " ").split()


def log(topic: str, message: str) -> None:
    if logs(topic):
        print(f"gridwork {topic}: {message}", file=sys.stderr)
