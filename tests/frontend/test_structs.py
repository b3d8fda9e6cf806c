"""Structs, enums and containers give what CPython gives."""

import abc
import copy
import dataclasses
import enum
import functools
from dataclasses import InitVar, dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
from helpers import assert_like_python, on_device

import gridwork as gw


class Vec(NamedTuple):
    x: int
    y: int = 7

    def __add__(self, other):
        return Vec(self.x + other.x, self.y + other.y)

    def __mul__(self, factor):
        return Vec(*(part * factor for part in self))

    __rmul__ = __mul__

    def __neg__(self):
        return self * -1

    def __matmul__(self, other):
        return sum(a * b for a, b in zip(self, other, strict=True))

    def __abs__(self):
        return abs(self.x) + abs(self.y)

    @property
    def flipped(self):
        return self._replace(x=self.y, y=self.x)

    @classmethod
    def splat(cls, value):
        return cls(value, value)

    @staticmethod
    def unit():
        return Vec(1, 0)


@dataclass
class Body:
    place: Vec
    mass: int = 2
    hits: list = field(default_factory=lambda: [0, 0])
    GRAVITY: ClassVar[int] = 3

    def fall(self, steps):
        for _ in range(steps):
            self.place += Vec(0, -self.GRAVITY)
            if self.place.y < 0:
                self.hits[self.place.x % 2] += 1
                return True
        return False

    def weight(self):
        return self.mass * self.GRAVITY

    @property
    def height(self):
        return self.place.y

    @height.setter
    def height(self, value):
        self.place = self.place._replace(y=value)


@dataclass
class Rocket(Body):
    fuel: int = field(default=0, kw_only=True)
    boost: InitVar[int] = 1
    thrust: int = field(init=False)

    def __post_init__(self, boost):
        self.thrust = boost * self.fuel

    def weight(self):
        return super().weight() + self.fuel


class Shuttle(Rocket):
    def __init__(self, crew):
        super().__init__(Vec(crew), fuel=5, boost=crew)
        self.__crew = crew

    def weight(self):
        return super(Shuttle, self).weight() + sum(self.__crew for _ in range(2))  # noqa: UP008


@dataclass(frozen=True, order=True, slots=True)
class Key:
    major: int
    minor: int = 0


@dataclass(slots=True)
class Counter:
    count: int = 0

    def __iadd__(self, amount):
        self.count += amount
        return self

    def __call__(self, scale):
        return self.count * scale

    def __bool__(self):
        return self.count > 0


class Stack:
    __slots__ = ("items", "size")

    def __init__(self):
        self.items, self.size = [0] * 4, 0

    def push(self, item):
        self[self.size] = item
        self.size += 1

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, item):
        self.items[index] = item

    def __contains__(self, item):
        return item in self.items

    def __iter__(self):
        return (self.items[i] for i in range(self.size))


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...

    @functools.cached_property
    def double(self):
        return 2 * self.area() if self.area() > 4 else 0


@functools.total_ordering
class Square(Shape):
    def __init__(self, side):
        super().__init__()
        self.side = side

    def area(self):
        return self.side**2

    def __eq__(self, other):
        return self.area() == other.area()

    def __lt__(self, other):
        return self.area() < other.area()


class Move(enum.IntEnum):
    STAY = 0
    LEFT = 1
    RIGHT = 2


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Mode(enum.Enum):
    SLOW = "slow"
    FAST = "fast"

    def factor(self):
        return 2 if self is Mode.FAST else 1


ORIGIN = Body(Vec(4, 5))
SQUARES = tuple(n * n for n in range(20))
NAMES = {"a": 1, "b": 2}


def named_tuples(a, b):
    v = 2 * Vec(a, b) + -Vec(y=a, x=1).flipped + Vec.splat(b) + Vec.unit() + Vec._make([a, a])
    x, y = v
    return x + 3 * y + v[1] + v @ Vec(b) + abs(v) + len(v) + (v == Vec(a, b)) + v._asdict()["x"]


def tuples_that_meet(a, b):
    v = Vec(0, 0)
    for i in range(a % 5):
        v = v + Vec(i, b) if i % 2 else v.flipped
    return v.x * 100 + v.y


def methods_that_assign(a, b):
    body = Body(Vec(a, b))
    landed = body.fall(a % 4)
    body.height += 10
    return landed + 2 * body.height + 100 * body.hits[0] + 1000 * body.hits[1]


def two_names_for_one_object(a, b):
    first = Counter(a)
    second, third = first, copy.copy(first)
    if b > 0:
        second += b
    return first.count * 100 + third(2) + bool(first)


def objects_that_meet(a, b):
    best = dataclasses.replace(ORIGIN, mass=a, hits=[0, 0])
    for i in range(b % 4):
        rival = Body(Vec(i, a), i * b)
        if rival.weight() > best.weight():
            best = rival
    best.mass += 1
    return best.mass + 10 * best.place.x + (ORIGIN if a > b else best).height


def inheritance(a, b):
    rocket, shuttle = Rocket(Vec(a), fuel=b), Shuttle(a)
    return rocket.weight() + rocket.thrust + 10 * shuttle.weight() + shuttle.thrust + isinstance(shuttle, Body)


def ordering(a, b):
    first, second = Key(a % 3, b), Key(b % 3, a)
    squares = Square(a), Square(b)
    flags = first < second, first >= second, first == second, squares[0] >= squares[1], squares[0] != squares[1]
    return sum(flag << place for place, flag in enumerate(flags)) + 32 * max(first, second).minor + squares[0].double


def own_container(a, b):
    stack = Stack()
    for i in range(4):
        if (a >> i) & 1:
            stack.push(b + i)
    return sum(stack) + 100 * len(stack) + 1000 * (3 in stack) + (stack[0] if stack else -1)


def enums(a, b):
    move = Move(a % 3)
    if b < 0:
        move = Move.STAY
    match move:
        case Move.LEFT:
            step = -1
        case Move.RIGHT:
            step = 1
        case _:
            step = 0
    access = Access.READ | (Access.WRITE if b > 2 else 0)
    total = sum(member for member in Move if member != move) + len(Move) + Mode("fast").factor()
    return step + 10 * move.value + 100 * (move is Move.RIGHT) + 1000 * access + total + len(Mode.SLOW.name)


def run_time_indices(a, b):
    vectors = (Vec(a, 1), Vec(2, b), Vec(a, b))
    grid = [[0] * 2 for _ in range(2)]
    grid[1][a % 2] = b
    return vectors[b % 3].x + SQUARES[a % 20] + (a, b, 5)[a % 3] + grid[a % 2][b % 2] + vectors[-1].y


def lists(a, b):
    items = [a, b]
    items.append(a * b)
    items += [1, 2]
    items.insert(0, items.pop())
    spare = items.copy()
    for i in range(a % 4):
        items[i] += i
    items.reverse()
    first, *middle, last = items
    return first + 3 * last + sum(middle[::2]) + spare[1] + items.count(2) + 7 * spare.index(b) + (items == spare)


def a_loop_sees_changes_to_its_list(a, b):
    items, place = [a, b, 1], 0
    for item in items:
        place += 1
        if place < len(items):
            items[place] += item
    return items[-1]


def dicts_and_sets(a, b):
    table = {"a": a, **{name: b * number for name, number in NAMES.items() if name != "a"}}
    return sum(table.values()) + table["b"] + table.get("c", a) + (a in {1, 5, -3}) + len(table) + ("a" in table)


def a_change_reaches_the_object_that_was_chosen(a, b):
    counters = [Counter(1), Counter(2), Counter(3)]
    counters[a % 3].count += 10
    chosen = counters[0] if b > 0 else Counter(7)
    chosen.count *= 2
    cube = [[[0] * 2 for _ in range(2)] for _ in range(2)]
    for i in range(a):
        cube[i % 2][b % 2][i // 2 % 2] += i
    cells = [cell for plane in cube for row in plane for cell in row]
    return sum(3**k * x for k, x in enumerate([*(counter.count for counter in counters), chosen.count, *cells]))


def objects_replaced_and_changed_in_a_loop(a, b):
    outer = Counter(Counter(a))
    spare = copy.deepcopy(outer)
    for i in range(b):
        outer.count.count += i
        if outer.count.count > 4:
            outer.count = Counter(-i)
        outer.count.count += 1
    return outer.count.count * 20 + spare.count.count


def dicts_with_run_time_keys(a, b):
    return {Move.STAY: 3, Move.LEFT: b, Move.RIGHT: 9}[Move(a % 3)] + 20 * {0: 4, 5: 9}.get(a, b)


FUNCTIONS = [
    a_change_reaches_the_object_that_was_chosen,
    objects_replaced_and_changed_in_a_loop,
    dicts_with_run_time_keys,
    named_tuples,
    tuples_that_meet,
    methods_that_assign,
    two_names_for_one_object,
    objects_that_meet,
    inheritance,
    ordering,
    own_container,
    enums,
    run_time_indices,
    lists,
    a_loop_sees_changes_to_its_list,
    dicts_and_sets,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_as_in_python(ctx, function):
    a, b = np.mgrid[-4:12, -3:6].reshape(2, -1)
    assert_like_python(function, a, b)


def test_a_fields_annotation_fixes_its_type(ctx):
    @dataclass
    class Pixel:
        level: gw.u8

    class Sample(NamedTuple):
        value: "gw.f16"

    def convert(x):
        pixel = Pixel(x)
        pixel.level += 100
        return pixel.level, Sample(x * 10 + 49).value

    assert on_device(convert, [200], width=2).tolist() == [[44, 2048]]


def test_structs_are_arguments_and_may_hold_tensors(ctx):
    @dataclass
    class Grid:
        cells: np.ndarray
        shift: Vec

        def at(self, i):
            return self.cells[(i + self.shift.x) % len(self.cells)] * self.shift.y

    @gw.kernel
    def rotate(grid, out):
        out[gw.thread_idx.x] = grid.at(gw.thread_idx.x)

    out = np.zeros(4, np.int64)
    rotate[1, 4](Grid(np.arange(4), Vec(1, 10)), out)
    assert out.tolist() == [10, 20, 30, 0]
