"""The analyses of typed bodies: regularity, which guards `grad`, and the effect `Rand`."""

from __future__ import annotations

from collections.abc import Sequence

from presk.frontend import graphs, types
from presk.frontend.program import (
    DERIVATIVES,
    DISCONTINUOUS,
    HELD,
    LOOPS,
    SMOOTH,
    Body,
    Function,
    Program,
    Value,
)
from presk.frontend.report import Fault, Report
from presk.support.source import Place

Class = tuple[int, Place | None]
"""A regularity class, and the operation responsible."""
Given = tuple[tuple[Value, tuple[Class, ...]], ...]
"""Formals that are functions, each with the classes of what a call passes."""

_SMOOTH: Class = (SMOOTH, None)
_DRAWS = ("sample", "dropout", "split_key")


def _worst(classes: Sequence[Class]) -> Class:
    return max(classes, key=lambda candidate: candidate[0], default=_SMOOTH)


def _callees_first(program: Program) -> list[tuple[Function, Body]]:
    def callees(function: Function) -> list[Function]:
        values = function.body.walk() if function.body else ()
        return [value.details["callee"] for value in values if "callee" in value.details]

    groups = graphs.components(program.functions, callees)
    return [(function, function.body) for function, *_ in groups if function.body]


def check_regularity(program: Program, report: Report) -> None:
    bodies = _Bodies(report)
    for function, body in _callees_first(program):
        function.classes = bodies.classes(body, ())


class _Bodies:
    """A body is followed again for each way in which the functions given to it are regular."""

    def __init__(self, report: Report) -> None:
        self.report, self.refused = report, set[Value]()
        self._known: dict[tuple[Body, Given], list[Class]] = {}

    def classes(self, body: Body, given: Given) -> list[Class]:
        if (body, given) not in self._known:
            self._known[body, given] = []  # ends a recursion, which is an error of its own
            found = _Flow(self, dict(given)).through(body)
            self._known[body, given] = [found.get(each, _SMOOTH) for each in body.parameters]
        return self._known[body, given]


class _Flow:
    def __init__(self, bodies: _Bodies, parameters: dict[Value, Sequence[Class]]) -> None:
        self.bodies, self.parameters = bodies, parameters
        """Of each function value whose definition is in sight."""
        self.captures: dict[Value, dict[Value, Class]] = {}

    def through(self, body: Body) -> dict[Value, Class]:
        """The class of the result in each parameter or outer value that reaches it."""
        for value in body.values:
            if value.op == "lambda":
                inner: Body = value.details["body"]
                found = self.captures[value] = self.through(inner)
                self.parameters[value] = [found.pop(p, _SMOOTH) for p in inner.parameters]
            elif value.op in DERIVATIVES:
                self.parameters[value] = self.parameters.get(value.operands[0], [_SMOOTH])
                self._check_grad(value, *self.parameters[value][0])
            elif "callee" in value.details:
                self._of_call(value)
        worst = {body.result: _SMOOTH}
        for value in reversed(body.values):
            if (later := worst.pop(value, None)) is None:
                continue
            for operand, own in self._dependencies(value):
                if own[0] != HELD:
                    worst[operand] = _worst([worst.get(operand, _SMOOTH), own, later])
        return worst

    def _dependencies(self, value: Value) -> list[tuple[Value, Class]]:
        classes: Sequence[Class] = [(regularity, value.at) for regularity in value.classes]
        if value.op == "lambda":
            return list(self.captures[value].items())
        if value.op == "apply":
            classes = [_SMOOTH, *self.parameters.get(value.operands[0], ())]
        elif value.op in LOOPS:
            # Whatever reaches the state passes through the function again.
            parameters = self.parameters.get(value.operands[0], ())
            state = _worst(parameters[: value.details["carried"]])
            classes = [state, state, _worst(parameters)]
        elif "callee" in value.details:
            classes = self._of_call(value)
        return list(zip(value.operands, [*classes, *[_SMOOTH] * len(value.operands)]))

    def _of_call(self, call: Value) -> Sequence[Class]:
        callee: Function = call.details["callee"]
        pairs = zip(callee.body.parameters if callee.body else (), call.operands)
        given = tuple((p, tuple(self.parameters[x])) for p, x in pairs if x in self.parameters)
        return self.bodies.classes(callee.body, given) if callee.body and given else callee.classes

    def _check_grad(self, grad: Value, regularity: int, culprit: Place | None) -> None:
        if regularity == DISCONTINUOUS and culprit and grad not in self.bodies.refused:
            self.bodies.refused.add(grad)
            message = f"the function under `{grad.op}` is discontinuous in its parameter"
            also = [(culprit, "the parameter reaches the result through this discrete operation")]
            notes = ["a tuple counts as one value, so keep indices out of the parameter"]
            is_tuple = isinstance(types.children(grad.type)[0], types.Tuple)
            help, label = "`stop_grad(x)` holds a choice constant", "differentiated here"
            notes *= is_tuple
            self.bodies.report.add(
                Fault("E3001", message, grad.at, label, also=also, notes=notes, help=help)
            )


def check_effects(program: Program, report: Report) -> None:
    for function in program.functions:
        for effect in function.syntax.effects:
            if effect.text != "Rand":
                message, help = f"there is no effect `{effect.text}`", "the only effect is `Rand`"
                report.add(Fault("E4002", message, effect.at, help=help))
    for function, body in _callees_first(program):
        use = next(filter(_draws, body.walk()), None)
        function.uses_rand = use is not None
        if use and all(effect.text != "Rand" for effect in function.syntax.effects):
            message = f"`{function.name}` uses `Rand` and does not declare it"
            also = [(function.syntax.name.at, "this function lacks `uses Rand`")]
            help = "write `uses Rand` before the `=`"
            report.add(Fault("E4001", message, use.at, "this draws", also=also, help=help))


def _draws(value: Value) -> bool:
    return value.op in _DRAWS or ("callee" in value.details and value.details["callee"].uses_rand)
