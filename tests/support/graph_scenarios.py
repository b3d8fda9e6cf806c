"""Runs one story twice, with `gw.graph` and without it, and compares all that it lets out."""

import dataclasses

import numpy as np

import gridwork as gw


def seen(value):
    """As plain data, at this moment. An array is the same whichever library it is from."""
    if isinstance(value, gw.Tensor | np.ndarray) or hasattr(value, "detach"):
        array = (
            value
            if isinstance(value, np.ndarray)
            else (value.detach().cpu() if hasattr(value, "cpu") else value).numpy()
        )
        return str(array.dtype), array.shape, repr(array.tolist())
    if isinstance(value, dict):
        return type(value).__name__, [(key, seen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [seen(item) for item in value]
    return seen(vars(value)) if dataclasses.is_dataclass(value) else (type(value).__name__, repr(value))


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, str(error)


def assert_same_story(story, *args):
    """`story(wrap, *args)` yields what it sees."""
    expected, found = ([seen(item) for item in story(wrap, *args)] for wrap in (lambda function: function, gw.graph))
    assert expected and found == expected


def stories(namespace):
    return [value for name, value in namespace.items() if name.startswith("story_")]
