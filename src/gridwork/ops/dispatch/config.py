"""What a project asks for: finds and reads gridwork.toml, and imports its extensions and the installed plug-ins."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import io
import os
import stat
import sys
import threading
import tomllib
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import Error, also_builtin
from gridwork.core.spelling import suggestion
from gridwork.ops.dispatch import registry
from gridwork.ops.dispatch.messages import describe_error, warn_once

FILE_NAME, TUNING_FILE_NAME = "gridwork.toml", "gridwork-tuning.toml"
_VERSION = 1
_KEYS = ("version", "extensions", "tuning", "ops")
_ROOT_MARKS = (".git", ".hg", "pyproject.toml", "setup.py")
_LARGEST = 1 << 20
_ENTRY_POINTS = "gridwork.ops"
failed_plugins: dict[str, str] = {}  # By module or file: what went wrong.
plugins_loaded = threading.Event()
_this_thread = threading.local()


class TomlFile:
    """A file in UTF-8, or in the encoding that its byte-order mark names."""

    def __init__(self, path: Path) -> None:
        import webencodings  # Most programs have no such file.

        self.path = path
        try:
            with path.open("rb") as file:
                raw = file.read(_LARGEST + 1)
            if len(raw) > _LARGEST:
                raise self.error("It is over the limit of 1 MiB.")
            text = webencodings.decode(raw, "utf-8")[0]
            if "\0" in text:
                raise UnicodeError("it has NUL characters")
            self.text = io.StringIO(text.replace("\ufeff", ""), newline=None).read()
            self.data = tomllib.loads(self.text)
            if "\ufffd" in str(self.data):  # In a comment, it does no harm.
                raise UnicodeError("a name or a value has bytes that are not UTF-8")
        except OSError as error:
            raise self.error(f"It cannot be read: {error.strerror}.") from None
        except UnicodeError as error:
            raise self.error(f"Save it as UTF-8. As it is, {error}.") from None
        except RecursionError:
            raise self.error("It is nested too deeply.") from None
        except tomllib.TOMLDecodeError as error:
            raise self.error(f"This is not valid TOML: {error}.") from None

    def error(self, message: str) -> Error:
        return also_builtin(ValueError, f"{self.path}: {message}")


@dataclass
class Config:
    tuning: Path  # Which need not exist yet.
    file: TomlFile | None = None
    extensions: list[str | Path] = field(default_factory=list)
    pins: dict[str, str] = field(default_factory=dict)  # An implementation's name, by its op's.


@functools.cache
def current() -> Config:
    """This process's configuration. It is read once, so that a change of directory does not change a choice."""
    if named := settings.config_file():
        if not os.path.isfile(named):
            raise also_builtin(ValueError, f"GRIDWORK_CONFIG names {str(named)!r}, which is not a file.")
        return _read(TomlFile(named.absolute()), allows_paths=True)
    folders = _folders_to_search()
    if path := _first(folders, FILE_NAME):
        return _read(TomlFile(path), allows_paths=False)
    root = folders[-1] if folders and _is_root(folders[-1]) else folders[0] if folders else Path()
    return Config(_first(folders, TUNING_FILE_NAME) or root / TUNING_FILE_NAME)


def _first(folders: list[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)


def _folders_to_search() -> list[Path]:
    """The working directory, and those above it up to the project's root, but none that others can put a file in."""
    try:
        folders = [Path.cwd()]
    except OSError:  # It has been deleted.
        return []
    for parent in folders[0].parents:
        if _is_root(folders[-1]) or _is_public(parent):
            break
        folders.append(parent)
    return folders


def _is_root(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in _ROOT_MARKS)


def _is_public(folder: Path) -> bool:
    if os.name != "posix":  # Windows has no such bits, and lets anyone write to a drive's top folder.
        return folder == folder.parent
    try:
        return bool(folder.stat().st_mode & stat.S_IWOTH) and not _is_root(folder)
    except OSError:
        return True


def _read(file: TomlFile, allows_paths: bool) -> Config:
    data = file.data
    if (version := data.get("version", _VERSION)) != _VERSION:
        raise file.error(f"This gridwork reads version {_VERSION} of the format, not {version!r}.")
    for key, value in data.items():
        if key not in _KEYS:
            looks_like_pin = "." in key or isinstance(value, dict)
            advice = suggestion(key.lower(), _KEYS) or (" Pins go under a line `[ops]`." if looks_like_pin else "")
            raise file.error(f"There is no setting {key!r}.{advice} The settings are {', '.join(_KEYS)}.")
    tuning = data.get("tuning", TUNING_FILE_NAME)
    if not isinstance(tuning, str) or not tuning or "\0" in tuning:
        raise file.error("`tuning` is the path of a tuning file, in quotes.")
    config = Config(_beside(file, tuning), file, list(_extensions(file, allows_paths)))
    if not isinstance(data.get("ops", {}), dict):
        raise file.error('`ops` is a table: a line `[ops]`, and then lines such as `"acme.fft" = "mine"`.')
    for op, name in _flattened(data.get("ops", {})):
        if op in _KEYS:
            raise file.error(f"`{op}` must come before the line `[ops]`.")
        if not isinstance(name, str):
            raise file.error(f"The pin of {op!r} must be one implementation's name, in quotes.")
        if op in config.pins:
            raise file.error(f"{op!r} is pinned twice.")
        config.pins[op] = name.strip()
    return config


def _beside(file: TomlFile, path: str) -> Path:
    return file.path.parent / os.path.expanduser(path)


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted name. To TOML, such a name with no quotes is a table in a table."""
    for key, value in table.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def is_path(extension: str) -> bool:
    return extension.endswith(".py") or "/" in extension or "\\" in extension


def _extensions(file: TomlFile, allows_paths: bool) -> Iterator[str | Path]:
    given = file.data.get("extensions", [])
    for item in given if isinstance(given, list) else [given]:
        if not isinstance(item, str) or not item.strip():
            raise file.error('`extensions` is a list of modules\' names, such as ["vendor_kernels"].')
        if is_path(item) and not allows_paths:
            raise file.error(
                f"The extension {item!r} is a file path, which only a file named by GRIDWORK_CONFIG may give, so that "
                "entering a folder cannot run its code. Name an installed module, or set GRIDWORK_CONFIG.",
            )
        yield _beside(file, item) if is_path(item) else item.strip()


def load_plugins() -> None:
    """Import the entry points and extensions, once. There is no lock, since a plug-in may call an op as it loads."""
    if plugins_loaded.is_set() or getattr(_this_thread, "is_loading", False):
        return
    extensions = current().extensions
    _this_thread.is_loading = True
    try:
        for point in _entry_points():
            package = f" of the package {point.dist.name}" if point.dist else ""
            _attempt(point.value, f"the entry point {point.name!r}{package}", point.load)
        for extension in extensions:
            _attempt(str(extension), f"an extension in {FILE_NAME}", functools.partial(import_module, extension))
    finally:
        _this_thread.is_loading = False
    plugins_loaded.set()


def _entry_points() -> list[Any]:
    from importlib import metadata  # Slow to import.

    try:
        return sorted(metadata.entry_points(group=_ENTRY_POINTS), key=lambda point: point.value)
    except Exception as error:  # Any package's damaged metadata can cause this.
        warn_once(_ENTRY_POINTS, f"The installed packages cannot be searched for plug-ins: {describe_error(error)}.")
        return []


def _attempt(name: str, origin: str, importer: Callable[[], Any]) -> None:
    if name in failed_plugins:
        return
    before = set(sys.modules)
    try:
        importer()
    except (Exception, SystemExit) as error:
        registry.forget(lambda module: module not in sys.modules and module not in before)
        failed_plugins[name] = describe_error(error)
        warn_once(name, f"The plug-in {name!r} ({origin}) failed to import, and is left out. {failed_plugins[name]}.")


def import_module(source: str | Path) -> types.ModuleType:
    """Import a module by its name, or by the path of its file or folder."""
    if isinstance(source, str):
        return importlib.import_module(source)
    path, name = (source / "__init__.py" if source.is_dir() else source).resolve(), source.stem
    while name in sys.modules:
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
