"""A pytest plugin that plans each op at its first call, and gives the result of running that plan natively."""

import collections

from gridwork.jit.launch import launchers
from gridwork.jit.launch.plans import Plans, _tables
from gridwork.jit.launch.tables import Plan

_miss, _counts = Plans.miss, collections.Counter()


def _plan_and_replay(plans, key, queue, *arguments):
    result, plan = _miss(plans, key, queue, *arguments), plans.plans.get(key)
    if type(plan) is not Plan or plan.written or any(item.has_failed() for item in (plan.queue, queue) if item):
        _counts["python"] += 1
        return result
    _counts["replayed"] += 1
    return plans.call(*arguments)


def _call_natively(plans, *arguments):
    plans._calls = plans._WAIT
    plans._count()
    return plans.call(*arguments) if launchers.can_be_native() else plans.miss(None, None, *arguments)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"replayed={_counts['replayed']} python={_counts['python']}")


Plans.miss, Plans._call_in_python = _plan_and_replay, _call_natively
for _table in list(_tables):
    _table.call = _table._call_in_python
