"""`gw.autotune`: chooses a host function's keywords by timing it, once for each key."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from gridwork.core import settings
from gridwork.core.errors import OutOfResources, also_builtin
from gridwork.core.spelling import suggestion
from gridwork.frontend import registry as kernel_calls
from gridwork.frontend.type_hints import signature_of
from gridwork.graphs.reach.bytecode import facts_of
from gridwork.jit import cache
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch import placement
from gridwork.ops.dispatch.declaring import expect_tolerances
from gridwork.ops.dispatch.messages import listed
from gridwork.tuner import choosing, keys, untimed
from gridwork.tuner.choosing import Call, Config
from gridwork.tuner.survey import Survey

_VERSION = "choice 1"  # Of what is kept on disk.
_MOST_CONFIGS = 10_000
# Dynamo can pass a string as a constant, but not an object.
_by_token: weakref.WeakValueDictionary[str, Tuned] = weakref.WeakValueDictionary()
_tokens = itertools.count()


def autotune(
    *,
    configs: Iterable[Mapping[str, Any]] | None = None,
    key: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float = 0,
    **choices: Iterable[Any],
) -> Callable[[Callable[..., Any]], Tuned]:
    """Choose a host function's keywords by timing it, as in `@gw.autotune(rows=[64, 128], stages=[2, 3])`.

    The first call for a key tries each combination of the `choices`, or each dict in `configs`, and the fastest is kept
    on disk. The key is the arguments' types with `key(*args)`, by default each extent rounded up to a power of two.
    Memory ends as if the function had run once. A combination that does not fit the device is skipped, and one whose
    result differs from the others' by more than `rtol` and `atol` is an error.
    """
    expect_tolerances(rtol, atol)
    if key is not None and not callable(key):
        raise also_builtin(TypeError, f"`key` is a function of the arguments, such as `lambda x: len(x)`, not {key!r}.")
    return functools.partial(Tuned, configs=_combinations(configs, choices), key=key, rtol=rtol, atol=atol)


def _combinations(configs: Any, choices: dict[str, Any]) -> list[Config]:
    if configs is None and not choices:
        raise also_builtin(TypeError, "`gw.autotune` needs something to choose, as in `@gw.autotune(rows=[64, 128])`.")
    dicts = [{}] if configs is None else list(configs) if isinstance(configs, Iterable) else []
    if not dicts or not all(isinstance(item, Mapping) and all(type(name) is str for name in item) for item in dicts):
        raise also_builtin(TypeError, f'`configs` is a list of dicts such as {{"rows": 64}}, not {configs!r}.')
    axes = []
    for name, given in choices.items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        if not (values := list(itertools.islice(given, _MOST_CONFIGS + 1)) if is_list else []):
            raise also_builtin(TypeError, f"`{name}` must be a list of one or more values to try, not {given!r}.")
        if any(name in item for item in dicts):
            raise also_builtin(TypeError, f"`{name}` is both a keyword of `gw.autotune` and in its `configs`.")
        axes.append([{name: value} for value in values])
    found = list(itertools.islice(itertools.product(dicts, *axes), _MOST_CONFIGS + 1))
    if len(found) > _MOST_CONFIGS:
        raise also_builtin(ValueError, f"There are over {_MOST_CONFIGS:,} combinations to try. List some in `configs`.")
    return [{name: value for part in parts for name, value in part.items()} for parts in found]


class _Choice(NamedTuple):
    config: Config
    holds: Callable[[], Any]  # Whether it still stands.


class Tuned:
    """A function whose keywords are chosen by timing. It is called without them, or with them to skip that."""

    def __init__(self, function: Any, configs: list[Config], key: Any, rtol: float | None, atol: float) -> None:
        if isinstance(function, Kernel):
            problem = f"`gw.autotune` wraps a host function. Write one that launches the kernel `{function.__name__}`."
            raise also_builtin(TypeError, problem)
        if not callable(function) or isinstance(function, type | staticmethod):
            raise also_builtin(TypeError, f"`gw.autotune` wraps a function, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", type(function).__name__)
        self.configs, self._key, self._tolerances = configs, key, (rtol, atol)
        self._settings = tuple(value for config in configs for value in config.values())
        self._tuned = frozenset(name for config in configs for name in config)
        parameters = signature_of(function).parameters
        self._check(parameters)
        self._positional = [name for name, item in parameters.items() if item.kind <= item.POSITIONAL_OR_KEYWORD]
        # No keyword that is tuned can be among this many arguments.
        self._first_tuned = min(map(self._positional.index, self._tuned & {*self._positional}), default=sys.maxsize)
        self._key_keywords = _keywords_of(key) if key else frozenset()
        self._quick, self._portable = keys.BY_RANK if key else keys.BY_SIZE
        self._token = f"{next(_tokens)}"
        _by_token[self._token] = self
        self._choices: dict[Any, _Choice] = {}
        self._by_disk_key: dict[str, int] = {}  # The disk may be read-only.
        self._locks: dict[int, Any] = {}  # By process, since a fork may copy one that is held.

    def _check(self, parameters: Mapping[str, inspect.Parameter]) -> None:
        named = [
            name for name, item in parameters.items() if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)
        ]
        if not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
            for name in sorted(self._tuned - {*named}):
                raise also_builtin(TypeError, f"`{self._name}` has no keyword `{name}`.{suggestion(name, named)}")
        for config, name in itertools.product(self.configs, sorted(self._tuned & {*named})):
            if name not in config and parameters[name].default is inspect.Parameter.empty:
                raise also_builtin(TypeError, f"The config {config} lacks `{name}`, which has no default.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        config = self._choose(args, kwargs)
        try:
            return self._function(*args, **kwargs, **config) if kwargs else self._function(*args, **config)
        except OutOfResources as error:
            if config:
                error.add_note(
                    f"`gw.autotune` took {choosing.describe(config)} without trying it on these arguments. Put what "
                    f"decides whether it fits in `key=`; and call `{self._name}.best(...)` before capturing or tracing."
                )
            raise

    def best(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The keywords that a call with these arguments gets. It may tune, but leaves memory as it was."""
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        return self._choose(args, kwargs) | {name: value for name, value in given.items() if name in self._tuned}

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        """The keywords to add to a call."""
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            return dict(_choose_while_compiling(self._token, len(args), tuple(kwargs), *args, *kwargs.values()))
        given: tuple[tuple[str, Any], ...] = ()
        values, options = args, kwargs
        if kwargs or len(args) > self._first_tuned:
            if kwargs.keys() >= self._tuned:
                return {}
            values, options, given = self._split(args, kwargs)
            if len(given) == len(self._tuned):
                return {}
        own = None
        if self._key:
            own = (
                self._key(*values, **{x: options[x] for x in options.keys() & self._key_keywords})
                if options
                else self._key(*values)
            )
        key = self._quick.key_of(values), own, placement.ambient_key(), given and keys.text_of(given)
        if options:
            key += (*options, self._quick.key_of(options.values()))
        try:
            choice = self._choices.get(key)
        except TypeError:
            raise also_builtin(TypeError, f"`key` must give a number, a string or a tuple, not {own!r}.") from None
        if choice is None or not choice.holds():
            arguments = [*values, *(options[name] for name in sorted(options))]
            portable = self._portable.key_of(arguments), sorted(options), own
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                choice = self._find(
                    Call(self._function, self._name, args, kwargs, *self._tolerances), dict(given), portable
                )
                self._choices[key] = choice
        return choice.config

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        """The other arguments that can go by position, those that cannot, and the tuned keywords that are given."""
        values, options, given = list(args), dict(kwargs), {}
        for name in self._positional[len(args) :]:
            if name not in options:
                break
            values.append(options.pop(name))
        if len(values) > self._first_tuned:
            named = dict(zip(self._positional, values, strict=False))
            given = {name: named.pop(name) for name in self._tuned & named.keys()}
            values[: len(self._positional)] = named.values()
        if options:
            given |= {name: options.pop(name) for name in self._tuned & options.keys()}
        return tuple(values), options, tuple(sorted(given.items())) if given else ()

    def _find(self, call: Call, given: Config, portable: Any) -> _Choice:
        """The stored choice; or else the fastest; or else, if this call cannot be timed, the first that fits."""
        configs = self._configs_with(given)
        if len(configs) == 1:
            return _Choice(configs[0], lambda: True)
        try:
            arguments = signature_of(self._function).bind(*call.args, **call.kwargs, **configs[0]).arguments
        except TypeError as error:
            raise also_builtin(TypeError, f"`{self._name}` cannot be called so: {error}.") from None
        survey = Survey((self._function, self._settings), arguments)
        devices = keys.devices_of(survey)
        hardware = [(device.kind, device.name, device.arch, device.compute_units) for device in devices]
        about = keys.text_of((hardware, portable, configs, given, self._tolerances))
        disk_key, is_same_code = cache.key_of(_VERSION, about, *keys.code_of(survey)), _code_guard(survey)
        if (index := self._by_disk_key.get(disk_key)) is None:
            index = cache.load(disk_key)
        if index is not None:
            return _Choice(configs[index], is_same_code)
        if obstacle := untimed.obstacle_to(survey, devices):
            config = choosing.first_that_fits(call, configs, survey, obstacle)
            settings.log("tune", f"{call} takes {choosing.describe(config)} untimed: {obstacle.reason}")
            tunings = self._by_disk_key, len(self._by_disk_key)
            return _Choice(config, lambda: obstacle.remains() and len(tunings[0]) == tunings[1] and is_same_code())
        index = self._by_disk_key[disk_key] = choosing.fastest(call, configs, survey)
        cache.store(disk_key, index)
        return _Choice(configs[index], is_same_code)

    def _configs_with(self, given: Config) -> list[Config]:
        """What is left to choose. If some combinations have the given values, it is among those."""
        text = keys.text_of
        alike = [item for item in self.configs if all(text(item.get(x, y)) == text(y) for x, y in given.items())]
        left = ({x: y for x, y in item.items() if x not in given} for item in alike or self.configs)
        return list({tuple((name, id(value)) for name, value in config.items()): config for config in left}.values())

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else _BoundTuned(self, owner)

    def __reduce__(self) -> Any:
        """By name where a function would go so, and otherwise with its function. Choices are found again on disk."""
        import cloudpickle  # Slow to import.

        name = getattr(self, "__qualname__", "")
        found = functools.reduce(lambda x, y: getattr(x, y, None), name.split("."), sys.modules.get(self.__module__))
        by_value = self.__module__ == "__main__" and "cloudpickle" in sys._getframe(1).f_globals.get("__name__", "")
        if found is self and not by_value:
            return name
        return object.__new__, (Tuned,), (self._function, self.configs, cloudpickle.dumps(self._key), self._tolerances)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, configs, key, tolerances = state
        Tuned.__init__(self, function, configs, pickle.loads(key), *tolerances)

    def __repr__(self) -> str:
        return f"<{self._name}, tuned over {listed(sorted(self._tuned) or ['nothing'])}>"


def _choose_while_compiling(token: str, count: int, names: tuple[str, ...], *values: Any) -> Any:
    return tuple(_by_token[token]._choose(values[:count], dict(zip(names, values[count:], strict=True))).items())


# As `torch.compiler.assume_constant_result` would: Dynamo calls it on example values, and does not trace the tuner.
vars(_choose_while_compiling)["_dynamo_marked_constant"] = True


class _BoundTuned:
    """A tuned method. Its object is the first argument."""

    __slots__ = ("_owner", "_tuned")

    def __init__(self, tuned: Tuned, owner: Any) -> None:
        self._tuned, self._owner = tuned, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tuned(self._owner, *args, **kwargs)

    def best(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._tuned.best(self._owner, *args, **kwargs)

    def __get__(self, owner: Any, kind: Any = None) -> Any:  # With this, `help` takes it for a function.
        return self

    @property
    def __wrapped__(self) -> Any:
        return types.MethodType(self._tuned._function, self._owner)

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self._tuned.__doc__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tuned"), name)

    def __reduce__(self) -> Any:
        return _BoundTuned, (self._tuned, self._owner)


@kernel_calls.builtin(Tuned.__call__)
def _call_from_kernel(tuned: Tuned, /, *args: Any, **kwargs: Any) -> Any:
    raise TypeError(f"`{tuned._name}` is tuned on the host. A kernel cannot call it.")


def _keywords_of(function: Callable[..., Any]) -> frozenset[str]:
    try:
        return frozenset(signature_of(function).parameters)
    except ValueError:  # Some compiled functions do not say.
        return frozenset()


def _code_guard(survey: Survey) -> Callable[[], bool]:
    """A test that the globals still name the same kernels and helpers, as they may not in a notebook."""
    scopes, names, values = list[Any](), list[str](), list[Any]()
    for function in survey.functions:
        for name in facts_of(function.__code__).globals:
            value = function.__globals__.get(name)
            if isinstance(value, Kernel | types.FunctionType) and name not in survey.assigned:
                scopes.append(function.__globals__), names.append(name), values.append(value)  # type: ignore[func-returns-value]
    return lambda: list(map(dict.get, scopes, names)) == values
