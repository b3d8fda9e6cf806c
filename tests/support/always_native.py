"""A pytest plugin that makes every launch through a native launcher if there can be one, even a kernel's first."""

import collections

from gridwork.jit import compiler
from gridwork.jit.launch import placement
from gridwork.jit.launch.example import Unsupported
from gridwork.jit.launch.launchers import Launchers
from gridwork.jit.launch.native.launcher import Launcher

_run, _learn = placement.run_with_arrays, Launchers.learn
_counts = collections.Counter()


def _learn_and_launch(launchers, example):
    queue, declined = example.queue, []
    if queue.device.kind == "cuda":  # As an earlier launch would have.
        queue._mailbox or queue._open_mailbox()
        queue.gpu.call("cuInit", 0)
    try:
        with compiler.lock:
            launcher = Launcher(example, lambda *args, **kwargs: declined.append(True))
            launcher.load()
    except Unsupported:
        _counts["python"] += 1
        return
    _learn(launchers, example)  # So that later launches, of any kind, meet it.
    launcher.function(example.sizes, *example.args, **example.kwargs)
    _counts["declined" if declined else "native"] += 1
    example.arguments.is_launched = not declined


def _run_unless_launched(queue, plan, arguments, launch):
    if not getattr(arguments, "is_launched", False):
        _run(queue, plan, arguments, launch)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(" ".join(f"{way}={_counts[way]}" for way in ("native", "declined", "python")))


Launchers.is_due = lambda launchers, program: True
Launchers.learn = _learn_and_launch
placement.run_with_arrays = _run_unless_launched
