"""The elements below Core: groups, nests, kernels and launches, each with what it costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import Operation

from presk.analysis.nodes import op_name as nest_name
from presk.dialects.core.base import TensorOp
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.structure import only_function
from presk.dialects.core.types import tensor_of
from presk.dialects.kernel.program import FunctionOp
from presk.dialects.realize import ALONE, CLASSES, GroupOp, NestOp
from presk.dialects.syntax import origin_of, site_of
from presk.numerics.plans import NestLayout
from presk.numerics.profiles import DEFAULT, Profile
from presk.numerics.realization import parse_realization
from presk.passes.realize.planned import name_of
from presk.reports.costs import Cost, argument_name, costs_of, turns
from presk.reports.elements import Element
from presk.reports.equations import op_name
from presk.reports.memory import Count, main_origin
from presk.reports.trace import Trace, function_of, mark_of
from presk.reports.words import duration, type_name
from presk.targets.c import Printer
from presk.targets.c.names import identifier
from presk.tune.machine.planner import Priced, plan


@dataclass
class Launched:
    """One group, and all that it became."""

    op: GroupOp
    runs: int
    costs: list[Cost]
    group: Element
    nests: list[Element]
    kernel: Element
    launch: Element

    @property
    def microseconds(self) -> float:
        return sum(cost.microseconds for cost in self.costs)


def _ops(nest: NestOp) -> list[TensorOp]:
    return [op for op in nest.block.ops if isinstance(op, TensorOp)]


def _schedule(nest: NestOp, tiles: tuple[int, ...]) -> str:
    schedule, root = nest.schedule.data, nest.root
    names = {x: axis.name for x, axis in zip(root.labels.result, root.tensor.axes) if axis.name}

    def axis(label: str) -> str:
        return names.get(label) or str(root.extents[label])

    cuts = [f"{abs(n)} of {axis(label)}" for label, n in zip(schedule.tiled, tiles) if n]
    parts = [f"tiles of {' × '.join(cuts)}" if cuts else "one tile"]
    if schedule.lanes:
        parts.append(f"{schedule.rows} rows × {schedule.width} lanes in registers")
        parts += [f"{schedule.depth} terms at a time"] * bool(schedule.depth)
    else:
        parts.append(f"vectors of {schedule.width}")
    return ", ".join(parts)


def _why(cost: Cost) -> str:
    schedule = cost.nest.op.schedule.data
    if not schedule.lanes:
        return "it is no product with a matrix, so it needs no register tile"
    if cost.nest.grouped_weights:
        return "its weights are integer groups, which lie in panels of that width"
    if schedule.depth:
        return "neither factor is packed ahead, so one chain of terms is copied at a time"
    return "only one factor has that axis, so it lies in panels; the rows fill the registers"


@dataclass(frozen=True)
class Choice:
    """The layout of the launches that one site names, beside the planner's others."""

    site: str
    layout: NestLayout
    microseconds: float
    terms: dict[str, float]
    others: list[Priced]
    """The best first."""
    why: str


class Lowering:
    def __init__(self, trace: Trace, memory: Count, profile: Profile = DEFAULT) -> None:
        self.profile = profile
        self.trace, self.memory, self.elements = trace, memory, trace.elements
        self.kernels = {op.kernel.data: op for op in trace.kernel.ops if isinstance(op, FunctionOp)}
        self.homes = defaultdict[str, list[tuple[NestOp, Element]]](list)
        """For an element of Core, the nests in which it or its parts run, with their groups."""
        self.launched: list[Launched] = []
        self._bytes = {b.name: b.size({}) for b in memory.given}
        self._numbers = {group: n for n, group in enumerate(memory.groups)}
        self._kernels: dict[str, Element] = {}
        self._nests = 0
        for n, (group, launch) in enumerate(zip(memory.groups, memory.host.launches, strict=True)):
            self.launched.append(self._lower(n, group, launch.launch.data.kernel))
        for kernel in self._kernels.values():
            uses = [each for each in self.launched if each.kernel is kernel]
            how = "share" if len(uses) > 1 else "lower"
            self.elements.link(kernel, (nest.id for each in uses for nest in each.nests), how)
        for each in self.launched:
            via = [nest.id for nest in each.nests]
            self.elements.link(each.launch, [each.kernel.id], "launch", via=via)

    def _lower(self, number: int, group: GroupOp, name: str) -> Launched:
        origin, costs, runs = (
            main_origin(group),
            costs_of(group, self._bytes, self.profile),
            turns(group),
        )
        owner = function_of(origin.site) if origin else only_function(self.trace.realize).entry.data
        call, kind = "/".join(self.trace.calls.path(origin)), group.kind.data
        members = [self._name(cost) for cost in costs]
        label = members[0] if kind == ALONE else f"{kind} of {len(members)}"
        facts = {"call": call, "class": CLASSES.get(kind, "one nest"), "runs": runs}
        facts["nests"] = ", ".join(members)
        element = self.elements.add("fusion", f"g{number}", label, owner, **facts)
        marks = [mark_of(op) for nest in group.nests for op in reversed(_ops(nest))]
        names = (argument_name(read.source) for cost in costs for read in cost.nest.reads)
        parents = [*marks, *(f"precision:{each}" for each in names if each)]
        sites = [site_of(nest.root) for nest in group.nests]
        self.elements.link(element, parents, "fuse", members=sites, stop=self._stop(group))
        nests = [self._nest(cost, group, element, runs) for cost in costs]
        if name not in self._kernels:
            types = dict.fromkeys(str(nest.pipeline.data.arith) for nest in group.nests)
            key = f"k{len(self._kernels)}"
            self._kernels[name] = self.elements.add(
                "kernel", key, name, owner, dtype=", ".join(types)
            )
        label = name + f" ×{runs}" * (runs != 1)
        launch = self.elements.add("launch", f"l{number}", label, owner, call=call, runs=runs)
        launched = Launched(group, runs, costs, element, nests, self._kernels[name], launch)
        launch.facts |= {"predicted_us": round(launched.microseconds, 3)}
        launch.facts["live_bytes"] = self.memory.live[number]
        return launched

    @staticmethod
    def _name(cost: Cost) -> str:
        nest = cost.nest
        if nest.kind != "map":
            return "product" if nest.kind == "contract" else nest.kind
        functions = dict.fromkeys(op_name(op) for op in _ops(nest.op) if isinstance(op, MapOp))
        return " ".join(functions) or nest_name(nest)

    def _nest(self, cost: Cost, group: GroupOp, parent: Element, runs: int) -> Element:
        nest, order = cost.nest.op, _schedule(cost.nest.op, group.tiles.data)
        schedule = nest.schedule.data
        tile = f"{schedule.rows}" * bool(schedule.lanes) + f"×{schedule.width}"
        element = self.elements.add(
            *("layout", f"n{self._nests}", f"{self._name(cost)} {tile}", parent.group),
            site=site_of(nest.root),
            call="/".join(self.trace.calls.path(origin_of(nest.root))),
            shape=type_name(tensor_of(nest.result)),
            order=order,
            why=_why(cost),
            type=str(nest.pipeline.data.storage),
            work=cost.work,
            bytes=cost.traffic,
            runs=runs,
            predicted_us=round(cost.microseconds, 3),
            terms={name: round(term, 3) for name, term in cost.terms.items()},
            runner_up=None,
            runner_up_us=None,
        )
        self._nests += 1
        self.elements.link(element, [parent.id], "tile")
        for op in _ops(nest):
            for earlier in self.elements.lineage(mark_of(op)):
                if earlier.id in self.trace.spans:
                    self.homes[earlier.id].append((nest, parent))
        return element

    def _stop(self, group: GroupOp) -> str:
        """Why the group ends where it does."""
        readers: dict[Operation, None] = {}
        for value in group.results:
            for use in value.uses:
                outer = use.operation.parent_op()
                readers[outer if isinstance(outer, NestOp) else use.operation] = None
        nests = [op for op in readers if isinstance(op, NestOp)]
        if len(nests) < len(readers):
            if any(op.regions and op not in nests for op in readers):
                return "a loop reads it"
            is_top = group.parent_op() is only_function(self.trace.realize)
            return "it is the function's result" if is_top else "it is a result of its loop's turn"
        if not nests:
            return "it is a check, which nothing reads"
        groups = sorted(
            {self._numbers[g] for op in nests if isinstance(g := op.parent_op(), GroupOp)}
        )
        if len(groups) > 1:
            return f"its readers are in different groups: {', '.join(f'g{n}' for n in groups)}"
        reader = min(nests, key=self.memory.groups[groups[0]].nests.index)
        own, theirs = {mark_of(nest.root) for nest in group.nests}, mark_of(reader.root)
        for candidate in self.trace.candidates:
            marks = {at.mark for _, at in candidate.ops if at}
            if candidate.outcome != "fired" and theirs in marks and own & marks:
                return (
                    f"the rule {candidate.rule} would join g{groups[0]}, and is {candidate.outcome}"
                )
        if self.memory.groups[groups[0]].parent is not group.parent:
            return f"its reader g{groups[0]} is in a loop"
        if reader.root.labels.consumed:
            return f"its reader g{groups[0]} is not elementwise ({op_name(reader.root)})"
        if all(tensor_of(x).lengths != tensor_of(reader.result).lengths for x in group.results):
            return f"its reader g{groups[0]} has another shape"
        return f"no rule of the chip joins it with its reader g{groups[0]}"

    def shares(self, cost: Cost) -> Iterator[tuple[str, float]]:
        """The marks of a nest's ops, each with its share: a sum takes all, and maps share alike."""
        root = cost.nest.op.root
        maps = [op for op in _ops(cost.nest.op) if isinstance(op, MapOp) and op.tensor.rank]
        ops = maps if maps and cost.nest.kind == "map" else [root]
        return ((mark_of(op), 1 / len(ops)) for op in ops)

    @cached_property
    def texts(self) -> dict[str, str]:
        return {name: str(kernel) for name, kernel in self.kernels.items()}

    def choices(self) -> list[Choice]:
        """The slowest first. Each is also written into its nests' facts."""
        options, choices = self.trace.options, []
        planned = parse_realization(options.realize).layout
        named = defaultdict[str, list[Launched]](list)
        for each in self.launched:
            named[name_of(each.op)].append(each)
        for row in plan(self.trace, self.profile, space="small"):
            launched = named[row.site]
            layout, terms = planned.get(row.site, NestLayout()), defaultdict[str, float](float)
            for name, term in (x for each in launched for c in each.costs for x in c.terms.items()):
                terms[name] += term
            others = sorted((x for x in row.ranked if x.layout != layout), key=lambda x: x.seconds)
            spent = sum(terms.values())
            why = "the plan names it" if row.site in planned else "the compiler's own rule gives it"
            if others and (best := others[0].seconds * 1e6) < spent:
                why += f"; {others[0].layout} is predicted to save {duration(spent - best)}"
            elif others:
                why += f", and none of {len(others)} others is predicted to be faster"
            choices.append(Choice(row.site, layout, spent, terms, others, why))
            for each in launched:
                for nest in each.nests:
                    nest.facts["why"] = f"{why}. In itself: {nest.facts['why']}"
                    if others:
                        scale = nest.facts["predicted_us"] / (spent or 1)
                        nest.facts["runner_up"] = str(others[0].layout)
                        nest.facts["runner_up_us"] = round(others[0].seconds * 1e6 * scale, 3)
        return sorted(choices, key=lambda choice: -choice.microseconds)

    def add_texts(self) -> None:
        for name, element in self._kernels.items():
            element.facts["text"] = self.texts[name]

    def add_machine_code(self) -> None:
        from presk.targets.llvm.listing import machine_code

        for name, code in machine_code(self.trace.kernel).items():
            self._kernels[name].facts |= code

    def add_c(self) -> None:
        printer = Printer(f"psk_{identifier(self.memory.host.entry.data)}")
        printer.host(self.trace.kernel, "void presk_run")
        for name, kernel in self._kernels.items():
            symbol, body = printer.functions[name]
            element = self.elements.add("c", symbol, symbol, kernel.group, text=body)
            self.elements.link(element, [kernel.id], "print")

    def close(self) -> None:
        """Says of each element without a successor why it has none."""
        for element in self.elements.by_id.values():
            link = self.elements.links.get(element.id)
            if self.elements.children.get(element.id) or element.stage in ("launch", "c"):
                element.ends = None
            elif element.facts.get("op") == "fold":
                element.ends = "computed by the host: it is a loop around launches"
            elif element.facts.get("op") == "gradient":
                element.ends = "expanded: its body and its derivatives stand in its place"
            elif link and link.details.get("rule") == "rotate" and not element.ends:
                element.ends = "taken over by the quantizer of the product, as butterflies"
            else:
                element.ends = element.ends or "never launched: no kernel reads it"
