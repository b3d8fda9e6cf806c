"""Programs that are outside the language, and what a good refusal of one looks like."""

import itertools
import linecache
import re
import textwrap
import traceback

import numpy as np

import gridwork as gw

PRELUDE = """\
import cmath, copy, dataclasses, enum, functools, itertools, math, operator, random, typing
import numpy as np
import gridwork as gw

class Pair(typing.NamedTuple):
    x: float
    y: float

@dataclasses.dataclass
class Box:
    x: float = 0

@dataclasses.dataclass(frozen=True)
class Sealed:
    x: float = 0

class Mode(enum.Enum):
    ON = "on"
    OFF = "off"

class Level(enum.IntEnum):
    LOW = 0

WRITABLE, FROZEN = np.ones(3), gw.constant(np.ones(3))
HOST_LIST, HOST_BOX, ITERATOR = [1, 2], Box(), iter(range(3))
"""
PARAMETERS = "t, m, ints, n, x, z, tiny, flag, box"
MARK = "  # <--"

# A statement, and something that its error must say. The error is on the line that ends in `#`, or the last.
REFUSALS = [
    ("try:  #\n    pass\nexcept Exception:\n    pass", "with `if`"),
    ("raise ValueError(n)", "Use `assert"),
    ("with open('f'):  #\n    pass", "`with`"),
    ("import os", "top of the module"),
    ("from math import sin", "top of the module"),
    ("class Inner:  #\n    pass", "top of the module"),
    ("async def wait(): pass", "plain `def`"),
    ("yield n", "cannot yield"),
    ("raise StopIteration", "with `return`"),
    ("def g():\n    yield 1\n    raise StopIteration  #\nsum(g())", "with `return`"),
    ("def g():\n    yield 1\n    yield 2\nv = g()\nnext(v)\nnext(v)", "class with `__next__`"),
    ("def g():\n    yield 1\nv = g()\nfor _ in range(n):\n    sum(v)", "only once"),
    ("def g():\n    yield 1\ng().send(None)", "no methods"),
    ("def g():\n    yield 1\nv = g() if flag else g()", "Make it outside"),
    ("def g():\n    yield 1\nzip(g(), g())", "only one generator"),
    ("def g():\n    yield 1\nitertools.cycle(g())", "list(...)"),
    ("def g():\n    if flag:\n        yield 1\ntuple(g())", "Use a `for` loop"),
    ("def g(k):\n    while k:  #\n        yield (k := k - 1)\nlist(g(n))", "Use a `for` loop"),
    ("def g():\n    while True:  #\n        yield\nlist(g())", "over 4,096"),
    ("def g(k):\n    if k:\n        yield from g(k - 1)  #\nsum(g(n))", "Write it as a loop"),
    ("def g():\n    v = yield from (1, 2)  #\nsum(g())", "Only a generator"),
    ("global COUNT\nCOUNT = n", "Write to a tensor"),
    ("del t[0]", "local variable"),
    ("{k for k in (1, 2)}", "tuple or a list"),
    ("{n: 1}", "known while compiling"),
    ("{'a': 1}['b']", "Use `.get`"),
    ("match box:\n    case Box(x=1):  #\n        pass", "Use `if`"),
    ("gw.thread_id.x", "`gw.thread_idx`"),
    ("gw.thread_idx.w", "`x`, `y`, `z`"),
    ("t[gw.thread_idx]", "integer"),
    ("gw.global_idx + 1", "`.x`"),
    ("math.sine(x)", "`math.sin"),
    ("flg", "`flag`"),
    ("t.shpe", "`shape`"),
    ("x.reall", "`real`"),
    ("early = late  #\nlate = 1", "Give it a value first"),
    ("for _ in range(n):\n    total += 1", "Give it a value first"),
    ("v = 1\nif flag:\n    v = (1, 2)\nt[0] = v", "one type"),
    ("v = None\nif flag:\n    v = 1\nt[0] = v", "with a flag"),
    ("v = t if flag else ints", "no single type"),
    ("v = t if flag else m", "no single type"),
    ("v = Mode.ON if flag else Mode.OFF", "IntEnum"),
    ("v = math.sin if flag else math.cos", "inside each branch"),
    ("def half():\n    if flag:\n        return 1\nhalf()", "on every path"),
    ("v = []\nfor _ in range(n):  #\n    v.append(1)", "gw.local"),
    ("v = [1]\nfor item in v:  #\n    v.append(item)", "a copy"),
    ("[k for k in range(n)]", "gw.Static"),
    ("[k for k in range(3) if k < n]", "Use a loop"),
    ("[0] * n", "gw.local"),
    ("(1, t)[n]", "gw.unroll"),
    ("(1, 2)[2]", "out of bounds"),
    ("(1, 2)[n:]", "Use a tensor"),
    ("v = (k for k in (1, 2))\nsum(v)\nsum(v)", "list comprehension"),
    ("first, second = 1, 2, 3", "one name for each"),
    ("for _ in n:  #\n    pass", "range(n)"),
    ("range(x)", "integer"),
    ("t[x]", "integer"),
    ("t[0, 0]", "ind"),
    ("n[0]", "Index a tensor"),
    ("t(0)", "[...]"),
    ("len(n)", "Use a tensor"),
    ("len(t, t)", "len(value)"),
    ("sum()", "sum(iterable, start=...)"),
    ("print(n, file=None)", "print(*values"),
    ("(lambda a: a)(1, b=2)", "no keyword `b`"),
    ("Pair(1)", "Pair(x, y)"),
    ("Box(y=1)", "Box(x=...)"),
    ("if t:  #\n    pass", "one of its elements"),
    ("x & 1", "int(...)"),
    ("n + 'a'", "Use numbers"),
    ("n is x", "Use `==`"),
    ("z < 1", "abs"),
    ("t[0] = z", ".real"),
    ("tiny + 1", "gw.f32(x)"),
    ("n // 2**70", "Use a float"),
    ("10**10**10", "Use a float"),
    ("gw.bitcast(t[0], gw.u64)", "one size"),
    ("'%d' % n", "f-string"),
    ("'{}'.format(n)", "f-string"),
    ("print(f'{x:d}')", "format"),
    ("print(f'{x:{n}}')", "known while compiling"),
    ("Pair(1, 2).x = 3", "_replace"),
    ("Sealed().x = 3", "dataclasses.replace"),
    ("box.x = 3", "dataclasses.replace"),
    ("HOST_BOX.x = 3", "that it made"),
    ("object.__setattr__(HOST_BOX, 'x', 3)", "that it made"),
    ("HOST_LIST.append(3)", "a copy"),
    ("one = Box()\nother = one if flag else Box()\none.x = 1\nt[0] = other.x", "Make a copy"),
    ("WRITABLE[0]", "gw.constant"),
    ("FROZEN[0] = 1", "constant"),
    ("sum(ITERATOR)", "Make it a tuple"),
    ("random.random()", "gw.random"),
    ("open('f')", "gw.comptime"),
    ("super().x", "in a method"),
    ("def forever(k):\n    return forever(k - 1) if k else 0  #\nforever(n)", "Write it as a loop"),
    ("for _ in gw.unroll(range(10**12)):  #\n    pass", "65,536"),
    ("for _ in gw.unroll(range(300)):\n    [0 for _ in range(300)]", "65,536"),
    ("gw.unroll(range(n))", "gw.Static"),
    ("gw.unroll(range(n), by=0)", "from 1 to"),
    ("gw.local(gw.f32, n)", "`n: gw.Static[int]`"),
    ("gw.local(gw.f32, 16385)", "64 KiB"),
    ("gw.static(t[0])", "pass it as an argument"),
    ("gw.static_assert(n > 0)", "gw.Static"),
    ("gw.static_assert(t.ndim == 2, f'the rank is {t.ndim}')", "the rank is 1"),
    ("gw.comptime(n + 1)", "known while compiling"),
    ("gw.comptime(1 // 0)", "ZeroDivisionError"),
    ("gw.atomic.add(t[0], 0, 1)", "(t, i, ...)"),
    ("gw.atomic.add(m, 0, 1)", "one index for each"),
    ("gw.atomic.xor(t, 0, 1)", "integers"),
    ("gw.atomic.add(t.view(gw.u8), 0, 1)", "32- and 64-bit"),
    ("gw.atomic.add(gw.local(gw.i32, 1), 0, 1)", "gw.shared"),
    ("gw.atomic.load(t, 0, order='release')", "'acquire'"),
    ("gw.atomic.add(t, 0, 1, scope=gw.warp)", "gw.block"),
    ("gw.cuda.asm(n)", "ASCII string"),
    ("gw.cuda.asm('mov.u32 %0, %2;', n, returns=gw.u32)", "%2"),
    ("gw.cuda.asm('', returns=gw.u8)", "16 bits or more"),
    ("gw.cuda.asm('', z)", "real type"),
    ("gw.cuda.asm('', 'r')", "needs a number"),
    ("gw.cuda.asm('', returns=3)", "gw.f32"),
]

_INTERNAL = re.compile(
    r"\b(Scalar|Closure|MaybeBound|Conflict|NumberType|NegativeLiteral|KernelStorage|unbound)\b|has a bug|<locals>|"
    r"\b_[a-z]\w*\(\)|gridwork\.(frontend|lang|core)"
)
_serials = itertools.count()


def marked(statement):
    return statement.replace("  #\n", MARK + "\n") if "  #\n" in statement else statement + MARK


def load(text):
    """Run `text` as a notebook runs a cell, and give its namespace."""
    name = f"<cell {next(_serials)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = {}
    exec(compile(text, name, "exec"), namespace)
    return namespace


_PRELUDE_NAMES = load(PRELUDE)


def refusal_of(body):
    """The error from compiling a kernel with this body, or None. It must be at the marked line, and be readable."""
    text = f"def kernel({PARAMETERS}):\n{textwrap.indent(body, '    ')}\n"
    namespace = load(text)
    namespace.update(_PRELUDE_NAMES)
    arrays = np.zeros(4, np.float32), np.zeros((4, 4), np.float32), np.zeros(4, np.int32)
    try:
        gw.kernel(namespace["kernel"]).compile(
            *arrays, 3, np.float32(1), 1j, gw.f8e4m3, True, namespace["Box"](), target="cuda:sm_80"
        )
    except gw.CompileError as error:
        assert error.location and error.location.text.rstrip().endswith(MARK), f"wrong line: {error}"
        assert not _INTERNAL.search(error.message), f"it shows the compiler's insides: {error}"
        assert _was_meant(error), f"it is an accident: {error}"
        return error
    return None


def _was_meant(error):
    """Whether gridwork raised this itself, or relays what Python says of the user's own compile-time values."""
    cause = error
    while isinstance(cause, gw.CompileError):
        cause = cause.__context__
    if cause is None or isinstance(cause, gw.Error) or error.message.startswith("Python raised"):
        return True
    line = traceback.extract_tb(cause.__traceback__)[-1].line
    return line.startswith("raise ") or error.message != str(cause)
