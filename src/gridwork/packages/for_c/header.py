"""Writes the header: `runtime.h`, each variant's code and plan, and a function for each kernel and kind of device."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

from gridwork.core import plan as layout
from gridwork.core.dtypes import DType, bool_, c128, f64, i64
from gridwork.core.errors import CompileError
from gridwork.core.target import CPU_SHARED_BYTES, MAX_THREADS_PER_BLOCK, MOST_RESIDENT_ON_HOST, Machine
from gridwork.core.tensor.annotations import Dim, PointerAnnotation, TensorType
from gridwork.ir.nodes import Function
from gridwork.jit.arguments import MAX_PARAMETERS
from gridwork.packages import parameters
from gridwork.packages.contents import Contents, Entry, Fixed, Parameter, Struct, Variant
from gridwork.packages.for_c import plans
from gridwork.packages.for_c.plans import string
from gridwork.runtime import messages
from gridwork.targets import cpu as cpu_target
from gridwork.targets import cuda, parse_target
from gridwork.targets.names import entry_name

OPENING = "/* Written by `gridwork build`."
_MAX_RANK = 8
_WEAK: dict[Any, DType] = {int: i64, float: f64, complex: c128}
_NUMBERS = {
    **{name: getattr(layout, name) for name in vars(layout) if name.startswith(("JOB_", "FAULT_", "STATUS_"))},
    "RECORD_WORDS": messages.fault_words(),
    "MAX_PARAMETERS": MAX_PARAMETERS,
    "CPU_SHARED_BYTES": CPU_SHARED_BYTES,
    "MOST_RESIDENT": MOST_RESIDENT_ON_HOST,
}
# Each x86 level's features that every GCC and Clang can ask about. No processor has these without the rest.
_X86_PROBES = ("sse4.2", "popcnt", "avx2", "fma", "bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl")


class _Leaf(NamedTuple):
    """A parameter of the C function. One that may be None is a pointer."""

    label: str
    name: str
    type: Any
    owner: Parameter

    @property
    def tensor(self) -> TensorType | None:
        if isinstance(self.type, PointerAnnotation):
            return TensorType(self.type.dtype, (Dim(self.label),))  # type: ignore[arg-type]
        return self.type if isinstance(self.type, TensorType) else None

    @property
    def dtype(self) -> DType:
        return _WEAK.get(self.type, self.type)

    @property
    def value(self) -> str:
        return f"(*{self.name})" if self.owner.is_optional else self.name

    def declaration(self) -> str:
        if self.tensor:
            kind = "gw_tensor"
        elif self.dtype.is_complex:
            return f"const {_c_type(self.dtype.real)} {self.name}[2]"
        else:
            kind = _c_type(self.dtype)
        return f"const {kind} *{self.name}" if self.owner.is_optional else f"{kind} {self.name}"


def _c_type(dtype: DType) -> str:
    if dtype.is_float and dtype.bits >= 32:
        return "float" if dtype.bits == 32 else "double"
    return "bool" if dtype is bool_ else f"{'u' * (dtype.kind != 'i')}int{dtype.bits}_t"


def _leaves(entry: Entry) -> list[_Leaf]:
    def walk(label: str, kind: Any, owner: Parameter) -> Iterator[tuple[str, Any, Parameter]]:
        if isinstance(kind, Struct):
            for pair in zip(parameters.labels(label, kind), kind.fields, strict=True):
                yield from walk(*pair, owner)
        elif not isinstance(kind, Fixed):
            yield label, kind, owner

    found: list[_Leaf] = []
    for label, kind, owner in (leaf for item in entry.parameters for leaf in walk(item.name, item.type, item)):
        name = f"{entry_name(label).strip('_')}_arg"  # Which is no keyword, macro or name of ours.
        found.append(_Leaf(label, name + str(len(found)) * any(leaf.name == name for leaf in found), kind, owner))
    return found


def _checks(leaves: list[_Leaf], absent: tuple[str, ...]) -> list[str]:
    calls, dims = [], dict[Dim, str]()
    for leaf in leaves:
        if leaf.tensor and leaf.owner.name not in absent:
            extents, start = leaf.tensor.extents or (), f"{string(leaf.label)}, &{leaf.value}"
            if len(extents) > _MAX_RANK:
                raise CompileError(f"`{leaf.label}`, which has more than {_MAX_RANK} axes")
            calls.append(f"gw_check_tensor_({start}, {len(extents)}, {leaf.tensor.dtype.real.itemsize})")
            if (part := leaf.tensor.dtype.real).kind != "V":  # A narrow float is its bits.
                wanted = f"{int(part.is_float and part.bits >= 32)}, {part.itemsize}"
                calls.append(f"gw_check_element_({start}, GW_NUMBER_({wanted}), {string(str(leaf.tensor.dtype))})")
            for axis, rule in enumerate(extents):
                own = f"{leaf.value}.shape[{axis}]"
                expected = (
                    dims.setdefault(rule, own) if isinstance(rule, Dim) else rule if isinstance(rule, int) else own
                )
                calls += [f"gw_check_extent_({start}, {axis}, {expected})"] * (expected != own)
    return [f"if ((status = {call})) return status;" for call in calls]


def _attempt(entry: Entry, leaves: list[_Leaf], variant: Variant, launch: str) -> list[str]:
    arguments: Any = parameters.arguments_for(entry.parameters, variant.absent, variant.outline)
    by_label = {leaf.label: leaf for leaf in leaves}
    values, tests, strides = [], [], (item for item in variant.outline if isinstance(item, tuple))
    for slot in parameters.slots_of(arguments.specs):
        leaf = by_label[arguments.names[slot.argument]]
        if slot.role == "address":
            values.append(f"(uintptr_t){leaf.value}.data")
            known = [(axis, step) for axis, step in enumerate(next(strides)) if step is not None]
            tests += [f"({leaf.value}.strides[{at}] == {step} || {leaf.value}.shape[{at}] <= 1)" for at, step in known]
        elif slot.role == "number":
            number = f"{leaf.name}[{slot.axis}]" if leaf.dtype.is_complex else leaf.value
            values.append(
                f"gw_{slot.dtype}_({number})" if slot.dtype and slot.dtype.is_float else f"(uint64_t){number}"
            )
        else:
            field = "shape" if slot.role == "extent" else "strides"
            values.append("0" if slot.role == "position" else f"(uint64_t){leaf.value}.{field}[{slot.axis}]")
    return [
        f"if ({' && '.join(tests) or 1}) {{",
        f"    uint64_t values[] = {{{', '.join([*values, '0, 0, 0'])}}};",
        f"    if ((status = {launch}, values, grid, block)) != GW_TRY_NEXT_) return status;",
        "}",
    ]


def _definitions(symbol: str, variant: Variant, machine: Machine) -> str:
    plan, binary, is_cpu = variant.plan, variant.binary, machine.kind == "cpu"
    sites = "".join(f"\n    {string(plans.site_text(plan, site))}," for site in plan.sites)
    fields = [f"{symbol}_plan", f"{symbol}_sites", len(plan.parameters), plan.cluster, int(plan.needs_residency)]
    fields += [int(plan.spins), binary.scratch_bytes, binary.work_bytes]
    if is_cpu:
        code, fields = f"void {symbol}_run(void *job, void *memory);", [*fields, f"{symbol}_run", "NULL, NULL, 0, 0"]
    else:
        lines = "".join(f"\n    {string(line)}" for line in binary.image.splitlines(keepends=True))
        code = f"static const char {symbol}_ptx[] ={lines};"
        fields += [
            f"NULL, {symbol}_ptx",
            string(plan.name),
            machine.arch[3:],
            int(cuda.is_for_one_generation(variant.binary)),
        ]
    parts = [code, f'static const char *const {symbol}_sites[] = {{{sites}\n    ""}};']
    parts.append(plans.plan_function(f"{symbol}_plan", variant))
    return "\n".join([*parts, f"static gw_code_ {symbol} = {{{', '.join(map(str, fields))}, {{NULL}}}};"])


def _function(name: str, entry: Entry, chosen: list[tuple[str, Variant]], machine: Machine) -> tuple[str, str]:
    """Its heading and its body."""
    leaves, is_cpu = _leaves(entry), machine.kind == "cpu"
    declared = [*["CUstream stream"] * (not is_cpu), "gw_dim3 grid", "gw_dim3 block", *map(_Leaf.declaration, leaves)]
    lines = [f"int status = gw_check_sizes_(grid, block, {entry.max_threads or MAX_THREADS_PER_BLOCK});"]
    lines.append("if (status) return status;")
    if probes := [f"!__builtin_cpu_supports({string(item)})" for item in _X86_PROBES if item in machine.features]:
        message = string(f"This processor cannot run code for {machine.arch}.")
        lines.append(f'if ({" || ".join(probes)}) return gw_fail_(GW_BAD_LAUNCH, "%s", {message});')
    for absent in dict.fromkeys(variant.absent for _, variant in chosen):
        tests = [f"{'!' * (leaf.owner.name in absent)}{leaf.name}" for leaf in leaves if leaf.owner.is_optional]
        inner = [*_checks(leaves, absent), "if (!grid.x || !grid.y || !grid.z) return GW_OK;"]
        for symbol, variant in chosen:
            launch = f"gw_run_on_cpu_(&{symbol}" if is_cpu else f"gw_run_on_cuda_(stream, &{symbol}"
            inner += _attempt(entry, leaves, variant, launch) if variant.absent == absent else []
        lines += [f"if ({' && '.join(tests)}) {{", *(f"    {line}" for line in inner), "}"] if tests else inner
    message = string(f"`{entry.name}` was not built for this device, this block or these arguments.")
    lines.append(f'return gw_fail_(GW_BAD_LAUNCH, "%s", {message});')
    return f"static inline int {name}({', '.join(declared)})", "".join(f"    {line}\n" for line in lines)


def _summary(entry: Entry) -> str:
    types = ", ".join(f"{leaf.label}: {getattr(leaf.type, '__name__', leaf.type)}" for leaf in _leaves(entry))
    return "/* " + string(f"{entry.name}({types})")[1:-1].replace("*", " ") + " */"


def _usable(contents: Contents, entry: Entry, kind: str) -> list[Variant]:
    """For a GPU, the newest target's first. For the CPU, only the most portable target's."""
    places = [place for place, machine in enumerate(contents.machines) if machine.kind == kind]
    if kind == "cpu":
        places = sorted(places, key=lambda place: len(contents.machines[place].features))[:1]
    else:
        places.sort(key=lambda place: -int(contents.machines[place].arch[3:]))
    variants = [variant for place in places for variant in entry.variants if variant.machine == place]
    if any(variant.plan.prints for variant in variants):
        raise CompileError("`print`")
    usable = [variant for variant in variants if not variant.plan.tensor_maps]
    if variants and not usable:
        raise CompileError("tensor maps. Build it for cuda:sm_89 too, whose code has none")
    return usable


def write(prefix: str, contents: Contents, functions: dict[int, Function]) -> tuple[str, bytes | None]:
    """The header, and the object file if there is CPU code."""
    prefix, declared, defined = entry_name(prefix), [], []
    exported: dict[str, Function] = {}
    target = None
    for kind, start, end in (("cpu", "", ""), ("cuda", "#ifdef CUDA_VERSION", "#endif")):
        declared.append(start)
        defined.append(start)
        for entry in contents.kernels:
            name = f"{prefix}_{entry_name(entry.name)}_{kind}"
            try:
                chosen = [(f"{name}_{number}_", item) for number, item in enumerate(_usable(contents, entry, kind))]
                if not chosen:
                    continue
                defined += [_definitions(symbol, item, contents.machines[item.machine]) for symbol, item in chosen]
                heading, body = _function(name, entry, chosen, machine := contents.machines[chosen[0][1].machine])
            except CompileError as error:
                raise CompileError(f"A C header cannot launch `{entry.name}`, since it has {error.message}.") from None
            declared += [_summary(entry), f"{heading};"]
            defined.append(f"{heading} {{\n{body}}}")
            if kind == "cpu":
                target = parse_target(f"cpu:{machine.arch}")
                exported |= {f"{symbol}_run": functions[id(item)] for symbol, item in chosen}
        declared.append(end)
        defined.append(end)

    numbers = ",\n".join(f"    GW_{name}_ = {value}" for name, value in _NUMBERS.items())
    runtime = (
        (resources.files(__package__) / "runtime.h").read_text().replace("/* LAYOUT */", f"enum {{\n{numbers}\n}};")
    )
    text = [
        f"{OPENING} For the GPU's functions, include <cuda.h> first. */",
        f"#ifndef GW_PACKAGE_{prefix}\n#define GW_PACKAGE_{prefix}",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        runtime,
        "/* The kernels. Each gives GW_OK, or else see gw_error(). */\n" + "\n".join(filter(None, declared)),
        *filter(None, defined),
        "#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return "\n\n".join(text), cpu_target.linkable_object(exported, target) if target else None
