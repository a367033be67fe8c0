"""The fusion rules that all chips share. They read index forms, and know no op by name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from xdsl.ir import SSAValue

from presk.analysis.nests import Nest, factor_sources
from presk.analysis.nodes import projects, reads_weights
from presk.chips import After, Before, End, Graph, Group, Rule, Shim
from presk.chips.shim import checked
from presk.dialects.core.index_form import Call, Expr, Read, walk
from presk.dialects.realize import ALONE, CLASSES, ROUND
from presk.support.diagnostics import UsageError

Candidates = Iterator[Group]

_MAX_GATHERED = 32
"""Nests at which a search for a whole pattern gives up growing it."""


def _is_maps(group: Group) -> bool:
    return group.count("map") == len(group.nests)


def _keeps_axes(whole: Group) -> bool:
    return len(whole.axes) == max(len(part.axes) for part in whole.parts)


def _products(group: Group) -> list[Nest]:
    return [nest for nest in group.nests if nest.is_product]


def _reduces_rows(nest: Nest) -> bool:
    """The dot product of two rows counts. Columns down several axes cannot be turned into rows."""
    if nest.sums_columns and nest.reduction and len(nest.reduction.over) > 1:
        return False
    return nest.kind not in ("map", "scatter", "running") and not nest.is_product


def _calls(nest: Nest, *functions: str) -> list[Call]:
    nodes = walk(*(piece.value for piece in nest.pieces))
    return [node for node in nodes if isinstance(node, Call) and node.function in functions]


def _unrounded(value: Expr) -> Expr:
    while isinstance(value, Call) and value.function.startswith(ROUND):
        (value,) = value.arguments
    return value


def _arguments(value: Expr, function: str) -> list[Expr]:
    """Of a call of `function`, but for roundings; of anything else, none."""
    if isinstance(value := _unrounded(value), Call) and value.function == function:
        return list(map(_unrounded, value.arguments))
    return []


# Contractions


def _epilogue(graph: Graph, group: Group) -> Candidates:
    if _is_maps(group):
        for producer in graph.producers(group):
            if producer.count("contract") == 1:
                yield from filter(_keeps_axes, [graph.join("epilogue", [producer, group])])


def _share_a_factor(first: Group, second: Group) -> bool:
    one, other = (
        {source for nest in _products(group) for source in factor_sources(nest)}
        for group in (first, second)
    )
    return bool(one & other) and (one | other).isdisjoint(first.results | second.results)


def _gated(graph: Graph, group: Group) -> Candidates:
    """One contraction may have taken the joining nest as its epilogue already."""
    producers = [producer for producer in graph.producers(group) if _products(producer)]
    pairs = itertools.combinations(producers, 2) if _is_maps(group) else ()
    for pair in (*((producer, group) for producer in producers), *pairs):
        if _share_a_factor(*pair):
            yield from filter(_keeps_axes, [graph.join("gated", [*pair, group])])


def _head_argmax(graph: Graph, group: Group) -> Candidates:
    if group.count("argmax") and not _products(group):
        for head in graph.producers(group):
            whole = graph.join("head_argmax", [head, group])
            if len(_products(head)) == 1 and len(whole.axes) == len(group.axes):
                yield whole


def _attention(graph: Graph, group: Group) -> Candidates:
    """A contraction, and all that leads from it to this one."""

    def is_end(each: Group) -> bool:
        found = _products(each)
        return each.kind != "attention" and len(found) == 1 and not reads_weights(found[0])

    if not is_end(group):
        return
    inner = _behind(graph, group, _is_rowwise)
    for scores in dict.fromkeys(p for each in inner for p in graph.producers(each) if is_end(p)):
        if projects(_products(scores)[0]):
            continue
        parts = [scores]
        for each in graph.ordered(inner):
            if any(producer in parts for producer in graph.producers(each)):
                parts.append(each)
        whole = graph.join("attention", [*parts, group])
        weighs = any(map(_reduces_rows, whole.nests)) and not _is_norm(graph, whole)
        if not weighs or not _has_whole_rows(whole):
            continue
        scaled = graph.join("attention", [*whole.parts, *_prologue(graph, scores, whole)])
        if len(scaled.nests) > len(whole.nests):
            yield scaled
        yield whole


def _prologue(graph: Graph, scores: Group, whole: Group) -> Iterator[Group]:
    """A scaling of the queries, which other spellings apply to the scores."""
    for producer in graph.producers(scores):
        is_own = producer.kind == ALONE and graph.readers(producer) == [scores]
        scales = is_own and _is_maps(producer) and len(producer.nests[0].reads) == 1
        if scales and len(graph.join("", [*whole.parts, producer]).axes) == len(whole.axes):
            yield producer


def _behind(graph: Graph, group: Group, wanted: Callable[[Group], bool]) -> list[Group]:
    """The wanted groups that lead to `group` through wanted groups only, the nearest first."""
    found = [group]
    for each in found:
        if len(found) < _MAX_GATHERED:
            found += [p for p in graph.producers(each) if wanted(p) and p not in found]
    return found[1:]


# Rows


def _is_rowwise(group: Group) -> bool:
    return all(nest.kind == "map" or _reduces_rows(nest) for nest in group.nests)


def _has_whole_rows(whole: Group) -> bool:
    """Whether a tile is some rows of each reduction."""
    reductions = [nest for nest in whole.nests if _reduces_rows(nest)]
    # Without an axis all of it runs on one thread, which suits only a single row.
    one_row = all(len(nest.domain) <= 1 for nest in whole.nests)
    return bool(whole.axes or one_row) and all(
        len(nest.domain) == len(whole.axes) for nest in reductions
    )


def _adds_totals(graph: Graph, group: Group) -> bool:
    """Whether it joins the sums of several whole tensors, as the norm of a gradient does."""
    makers = filter(None, map(graph.nest_of, group.operands))
    return sum(nest.kind == "sum" and not nest.domain for nest in makers) > 2


def _around(graph: Graph, kind: str, seed: Group) -> Group:
    """All that can run on the rows of `seed`, with it."""
    whole, grown = graph.join(kind, [seed]), True
    while grown and len(whole.nests) < _MAX_GATHERED:
        grown = False
        for near in filter(_is_rowwise, (*graph.producers(whole), *graph.readers(whole))):
            if _adds_totals(graph, near):
                continue
            larger = graph.join(kind, [*whole.parts, near])
            if _has_whole_rows(larger) and graph.is_legal(larger):
                whole, grown = larger, True
    return whole


def _terms(graph: Graph, nest: Nest) -> Iterator[Expr]:
    """What a sum adds up, through a stored tensor and a mask."""
    value = _unrounded(nest.pieces[0].value)
    if nest.kind not in ("sum", "contract") or nest.is_product:
        return
    if isinstance(value, Read) and (maker := graph.nest_of(value.source)) and maker.kind == "map":
        value = _unrounded(maker.pieces[0].value)
    yield from _arguments(value, "where") or [value]


def _sums(graph: Graph, group: Group, is_term: Callable[[Call], bool]) -> bool:
    terms = (term for nest in group.nests for term in _terms(graph, nest))
    return any(isinstance(term, Call) and is_term(term) for term in terms)


def _is_power(term: Call) -> bool:
    return term.function == "exp"


def _is_square(term: Call) -> bool:
    return term.function == "mul" and term.arguments[0] == term.arguments[1]


def _softmax(graph: Graph, group: Group) -> Candidates:
    if group.kind == ALONE and _sums(graph, group, _is_power):
        whole = _around(graph, "softmax", group)
        if len(whole.parts) > 1 and not _is_norm(graph, whole):
            yield whole


def _is_norm(graph: Graph, whole: Group) -> bool:
    return _sums(graph, whole, _is_square) and any(_calls(nest, "sqrt") for nest in whole.nests)


def _norms(graph: Graph, kind: str, group: Group) -> Candidates:
    if group.kind == ALONE and _sums(graph, group, _is_square):
        whole = _around(graph, kind, group)
        if len(whole.parts) > 1 and _is_norm(graph, whole) and not _sums(graph, whole, _is_power):
            yield whole


def _starts_with_a_sum(whole: Group) -> bool:
    """Whether its first nest adds two tensors of its own shape."""
    piece = whole.nests[0].pieces[0]
    if piece.reduction or not _arguments(piece.value, "add"):
        return False
    return sum(read.indices == piece.write for read in piece.reads()) >= 2


def _add_norm(graph: Graph, group: Group) -> Candidates:
    return filter(_starts_with_a_sum, _norms(graph, "add_norm", group))


def _norm(graph: Graph, group: Group) -> Candidates:
    for whole in _norms(graph, "norm", group):
        yield graph.join("norm", whole.parts[_starts_with_a_sum(whole) :])


def _rows(graph: Graph, group: Group) -> Candidates:
    if _is_rowwise(group):
        for producer in filter(_is_rowwise, graph.producers(group)):
            whole = graph.join("rows", [producer, group])
            if not _is_maps(whole) and _has_whole_rows(whole):
                yield whole


# Elementwise nests


def _rotation(graph: Graph, group: Group) -> Candidates:
    """`x·c ± x′·s`, where x′ is another element of x: read in place, or from a shuffled copy."""

    def shuffle_of(source: SSAValue, read: Read) -> Group | None:
        maker = graph.group_of(read.source)
        is_copy = maker is not None and maker.kind == ALONE and _is_maps(maker)
        return maker if maker and is_copy and maker.operands == (source,) else None

    if group.kind != ALONE or not _is_maps(group):
        return
    for total in _calls(group.nests[0], "add", "sub"):
        reads = [[f for f in _arguments(t, "mul") if isinstance(f, Read)] for t in total.arguments]
        if list(map(len, reads)) != [2, 2] or len({*reads[0], *reads[1]}) != 4:
            continue
        for x, other in (*itertools.product(*reads), *itertools.product(*reversed(reads))):
            if other.source is x.source:
                yield graph.join("rotation", [group])
            elif shuffled := shuffle_of(x.source, other):
                yield from filter(lambda w: w.axes, [graph.join("rotation", [shuffled, group])])


def _chain(graph: Graph, group: Group) -> Candidates:
    if _is_maps(group):
        for producer in filter(_is_maps, graph.producers(group)):
            yield from filter(_keeps_axes, [graph.join("chain", [producer, group])])


def _rule(name: str, find: Callable[[Graph, Group], Candidates]) -> Rule:
    return Rule(name, (name,), find)


SHARED = (
    _rule("epilogue", _epilogue),
    _rule("gated", _gated),
    _rule("softmax", _softmax),
    _rule("add_norm", _add_norm),
    _rule("norm", _norm),
    _rule("rows", _rows),
    _rule("attention", _attention),
    _rule("head_argmax", _head_argmax),
    _rule("rotation", _rotation),
    _rule("chain", _chain),
)
QUANTIZING = "quantizing"
"""The rule that comes after all others, once the activations have their quantizers."""


def rules_of(shim: Shim) -> list[Rule]:
    """The shared rules and the chip's own, in order."""
    own, shared = list(shim.rules()), [rule.name for rule in SHARED]
    for n, rule in enumerate(own):
        checked(shim, "rules", rule, Rule, "a list of Rule")
        subject = f"the rule `{rule.name}` of the chip `{shim.name()}`"
        if isinstance(rule.classes, str):
            raise UsageError(f"{subject} needs a tuple of classes, as in ({rule.classes!r},)")
        if not isinstance(rule.position, Before | After | End):
            raise UsageError(f"{subject} must stand at Before(rule), After(rule) or End()")
        if rule.name in (*shared, QUANTIZING, *(other.name for other in own[:n])):
            raise UsageError(f"{subject} has the name of another rule")
        if unknown := set(rule.classes) - set(CLASSES):
            raise UsageError(f"{subject} builds the unknown class `{min(unknown)}`")
        if not isinstance(rule.position, End) and rule.position.rule not in shared:
            raise UsageError(
                f"{subject} stands by `{rule.position.rule}`, which is no shared rule; "
                f"those are {', '.join(shared)}"
            )

    def at(position: Before | After | End) -> list[Rule]:
        return [rule for rule in own if rule.position == position]

    around = ((*at(Before(rule.name)), rule, *at(After(rule.name))) for rule in SHARED)
    return [*itertools.chain(*around), *at(End())]
