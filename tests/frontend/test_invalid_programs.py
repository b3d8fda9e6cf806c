"""Random programs that are outside the language or ill-typed. GRIDWORK_TEST_PROGRAMS says how many of each kind."""

import os
import textwrap
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from invalid_programs import MARK, REFUSALS, marked, refusal_of

pytestmark = pytest.mark.no_ptxas
seeded = settings(
    max_examples=int(os.environ.get("GRIDWORK_TEST_PROGRAMS", "150")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

SURROUNDINGS = [
    "if n > 1:\n{}",
    "if x < 0:\n    t[0] = 1\nelif n:\n{}\nelse:\n    return",
    "for i in range(n):\n{}",
    "for i in range(n):\n    if t[i]:\n        break\nelse:\n{}",
    "for i in (1, 2.5):\n{}",
    "while t[0] < 3:\n    t[0] += 1\n{}",
    "s = 0\nfor row in m:\n    s += row[0]\n{}\nt[0] = s",
    "match n:\n    case 1:\n        pass\n    case _:\n    {}",
    "def inner():\n{}\ninner()",
    "def inner(k):\n{}\nfor _ in map(inner, range(n)):\n    pass",
]


def surround(body, templates):
    for template in templates:
        margin = "    " + next(line for line in template.splitlines() if "{}" in line).removesuffix("{}")
        body = template.replace(margin[4:] + "{}", textwrap.indent(body, margin))
    return body


surroundings = st.lists(st.sampled_from(SURROUNDINGS), max_size=3)


@seeded
@given(st.sampled_from(REFUSALS), surroundings)
def test_a_refusal_is_the_same_wherever_the_statement_stands(refusal, templates):
    statement, advice = refusal
    error = refusal_of(surround(marked(statement), templates))
    assert error is not None and advice in error.message


VALUES = """
n x z tiny flag t m ints box t[0] ints[0] m[0] t.flat t.shape gw.u8(3) gw.f16(x) gw.u64(n) 0 1 -1 3 2.5 1j True None ...
2**63 -2**70 10**400 1e308 math.nan 'a' '' b'a' f'{n}' () (n,x) (1,t) (1,2) [] [n,1] {} {'a':n} {1,2} range(3) range(n)
range(10**18) slice(n) Pair(n,x) Box(n) Sealed(1) Pair Box Mode Mode.ON Level Level.LOW HOST_LIST HOST_BOX FROZEN
gw.f32 gw.i8 gw.c64 gw.bool int np.float32 np.dtype('i4') gw math gw.thread_idx gw.block gw.target abs (lambda:n)
(lambda*a:a) t.fill zip(t,t) enumerate((1,2)) iter(t) iter((1,n)) gw.unroll(t,by=2) gw.Layout.row_major(2,n)
""".split()
FUNCTIONS = """
abs all any bool callable chr complex dict divmod enumerate filter float format frozenset getattr hasattr hash hex id
int isinstance issubclass iter len list map max min next object ord pow print range repr reversed round set setattr
slice sorted str sum super tuple type vars zip Pair Pair._make Box Sealed Mode Level copy.copy dataclasses.replace
dataclasses.astuple dataclasses.fields functools.reduce functools.partial itertools.product itertools.chain
itertools.count itertools.repeat operator.add operator.index operator.itemgetter operator.contains math.floor math.sqrt
math.prod math.isnan math.hypot math.gcd cmath.exp np.float32 np.int8 np.maximum np.finfo gw.f32 gw.bf16 gw.u8 gw.bool
gw.c64 gw.f8e5m2 gw.bitcast gw.static gw.static_assert gw.comptime gw.unroll gw.ceildiv gw.clamp gw.fma gw.clz gw.mulhi
gw.local gw.shared gw.fence gw.atomic.add gw.atomic.max gw.atomic.load gw.atomic.compare_exchange gw.cuda.asm
gw.warp.shuffle gw.warp.ballot gw.block.range
""".split()
ATTRIBUTES = """
x real imag dtype shape value name start items get append extend insert pop sort index count copy astype item bit_count
conjugate is_integer reshape view _replace _asdict format join __class__ __name__ nothing
""".split()
OPERATORS = [*"+ - * / // % ** << >> & | ^ @ == != < >= is in and or".split(), "not in"]
KEYWORDS = "key default start strict by reverse order scope returns x sep repeat".split()


def compound(parts):
    def spelled(template, *pieces):
        return st.tuples(*pieces).map(lambda texts: template.format(*texts))

    argument = st.one_of(parts, parts, parts, spelled("*{}", parts))
    keyword = st.one_of(spelled("{}={}", st.sampled_from(KEYWORDS), parts), spelled("**{}", parts))
    arguments = st.tuples(st.lists(argument, max_size=3), st.one_of(st.just([]), st.lists(keyword, max_size=1)))
    arguments = arguments.map(lambda groups: ", ".join(groups[0] + groups[1]))
    call = spelled("{}({})", st.sampled_from(FUNCTIONS), arguments)
    return st.one_of(
        call,
        spelled("{}({})", st.sampled_from(FUNCTIONS), parts),
        spelled("{}({}, {})", st.sampled_from(FUNCTIONS), parts, parts),
        spelled("({} {} {})", parts, st.sampled_from(OPERATORS), parts),
        spelled("({}{})", st.sampled_from(["-", "+", "~", "not "]), parts),
        spelled("({}).{}", parts, st.sampled_from(ATTRIBUTES)),
        spelled("({}).{}({})", parts, st.sampled_from(ATTRIBUTES), arguments),
        spelled("({})({})", parts, arguments),
        spelled("({})[{}]", parts, st.one_of(parts, spelled("{}:{}", parts, parts), spelled("{}, {}", parts, parts))),
        spelled("({} if {} else {})", parts, st.one_of(st.just("flag"), parts), parts),
        spelled("[{} for k in {} if {}]", st.one_of(st.just("k"), parts), parts, parts),
        spelled("{{{}: {}, **{}}}", parts, parts, parts),
    )


STATEMENTS = [
    "{0}",
    "t[0] = {0}",
    "v = {0}; v += {1}",
    "v = {0}; v[{1}] = {2}",
    "v = {0}; v.x = {1}",
    "first, *rest = {0}",
    "v: gw.i32 = {0}",
    "print({0}, {1})",
    "v = {0}; print(f'{{v:5}}')",
    "assert {0}, {1}",
    "while {0}: break",
    "for v in {0}: w = v if flag else {1}",
    "for v, w in {0}: t[0] = v",
    "v = {0}{mark}\nfor _ in range(n): v = {1}{mark}\nprint(v)",
    "v = {0}{mark}\nif flag: v = {1}{mark}\nt[0] = v[0]",
]
values = st.sampled_from(VALUES)
expressions = st.one_of(values, compound(values), compound(st.one_of(values, compound(values))))


@seeded
@given(st.sampled_from(STATEMENTS), compound(values) | expressions, expressions, values, surroundings)
def test_anything_compiles_or_is_refused_clearly(statement, first, second, third, templates):
    """Values of every kind meet operations of every kind. `refusal_of` judges the error, if there is one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        error = refusal_of(surround(statement.format(first, second, third, mark=MARK) + MARK, templates))
    assert error is None or error.message.endswith((".", "?")) or "static assertion" in error.message
