"""Arrays of structs, against NumPy: swaps, references, copies, and views of elements and of fields that may overlap."""

import family_tensors
from comparing_tensors import KEEPS_A_REFERENCE, compare
from family_tensors import Base

__all__ = ["compare", "write_program"]

_FIELDS = (
    [("key", "i4"), ("rank", "i4")],
    [("tag", "i1"), ("key", "i8"), ("rank", "i8"), ("mass", "f4")],
    [("key", "i4"), ("near", "i4", (3,)), ("far", "i4", (3,)), ("rank", "i4"), ("tag", "i2")],
)


class Writer(family_tensors.Writer):
    def choose_dtype(self):
        self.fields = self.choices.pick(*_FIELDS[: 1 if self.size == "large" else None])
        return f"np.dtype({self.fields}, align=True)"

    def add_memory(self):
        super().add_memory(("local", "shared", "workspace", "chosen"))

    def element(self):
        return self.view([])

    def move(self):
        (extents, view), self.elementwise = self.target(), []
        source = self.operand(extents, self.elementwise)
        return [f"if IN_NUMPY: oracle.assigns({view}, [{source}], [])", f"{view}[...] = value({source})"]

    def among_fields(self):
        structs = self.bases
        self.bases = [Base(f"{base.text}[{name!r}]", base.shape) for base in structs for name in ("key", "rank")]
        try:
            return self.choices.pick(self.assignment, self.assignment, self.swap)()
        finally:
            self.bases = structs

    def rotation(self):
        elements = [self.element() for _ in range(self.choices.pick(2, 2, 3))]
        targets, values = list(elements), [f"value({element})" for element in [*elements[1:], elements[0]]]
        if self.choices.one_in(3):
            place, field = self.choices.below(len(targets) + 1), f"{self.element()}.key"
            targets.insert(place, field)
            values.insert(place, f"{self.element()}.rank")
        if len(targets) > 2 and self.choices.one_in(2):
            targets[:2], values[:2] = ([f"({', '.join(items[:2])})"] for items in (targets, values))
        return [f"{', '.join(targets)} = {', '.join(values)}"]

    def arrays_in_fields(self):
        if len(self.fields[1]) < 3:
            raise LookupError
        first, second = self.element(), self.element()
        return [
            self.choices.pick(
                f"{first}.near, {second}.far = value({second}.far), value({first}.near[::-1])",
                f"{first} = (1, value({second}.far), value({second}.near), {second}.key, 2)",
                f"{first}.near[1:] += value({second}.near[:-1])",
            )
        ]

    def through_a_variable(self):
        name, first, second = self.choices.fresh("kept"), self.element(), self.element()
        swap = [f"{first} = value({second})", f"{second} = {name}"]
        if self.choices.one_in(2):
            return [f"{name} = {first}.copy()", *swap]
        return [KEEPS_A_REFERENCE, f"{name} = value({first})", *swap]

    def through_a_reference(self):
        name, other = self.choices.fresh("q"), self.element()
        uses = [f"{name}.key += {other}.rank", f"{other}.rank = 5", f"{name}.rank -= 1", f"{other} = {name}"]
        return [f"{name} = {self.element()}", *(self.choices.pick(*uses) for _ in range(3))]

    def kinds(self):
        whole = {self.move: 4, self.swap: 2, self.among_fields: 3}
        single = {self.rotation: 4, self.arrays_in_fields: 2, self.through_a_variable: 2, self.through_a_reference: 2}
        return whole | single if self.size == "small" else whole


def write_program(choices):
    return Writer(choices).program()
