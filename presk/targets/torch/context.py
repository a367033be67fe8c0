"""What the definitions of one exported file share, and what one function reads from its formals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from presk.frontend import types
from presk.frontend.program import File, Function, Program
from presk.frontend.types import Params, Tensor, Type
from presk.support.diagnostics import PreskError, error
from presk.support.dims import Dim
from presk.support.source import Place
from presk.support.windows import Windows
from presk.targets.torch import trees
from presk.targets.torch.code import Code, binary, listed, number
from presk.targets.torch.names import Names, Namespace, home_of
from presk.targets.torch.spelling import linear

DTYPE, DEVICE, TRAINING = "dtype", "device", "training"

Equation = tuple[Code | Windows, Dim]
"""A length or a number of windows, and the form that it equals."""


def no_form(what: str, at: Place, help: str | None = None) -> PreskError:
    return error("E8001", f"{what} has no PyTorch form", at.span, help=help)


@dataclass(frozen=True)
class Interface:
    """How a printed function is called."""

    name: str
    keywords: dict[str, str]
    """What its arguments do not tell it: dimension variables, `DTYPE`, `DEVICE` and `TRAINING`."""
    defaults: int
    """How many of its last formals have a default in Python."""


@dataclass
class Unit:
    """One Python file. `reads` collects the global names that its code reads."""

    program: Program
    names: Names
    file: File
    interfaces: dict[Function, Interface]
    checks_shapes: bool = False
    unrolls: bool = False
    reads: set[str] = field(default_factory=set)

    def read(self, name: str) -> str:
        """Notes a helper, a module such as `math`, or a function of one, and returns it."""
        self.reads.add(name.partition(".")[0])
        return name

    def functional(self, name: str) -> str:
        return self.read(f"{self.names.functional}.{name}")

    def reference(self, owner: object, at: Place | None = None) -> str:
        """A global of this file or of one that it imports."""
        home = home_of(owner)
        name = self.interfaces[owner].name if isinstance(owner, Function) else self.names.of[owner]
        if home is not self.file and at and not self._reaches(home):
            what = f"a use of `{name}` in a file that does not import it"
            raise no_form(what, at, "give the formals of this function types")
        if home is self.file or not self.names.is_shared(name):
            return self.read(name)
        return self.read(f"{self.names.aliases[home]}.{name}")

    def constant(self, file: File, name: str) -> Code:
        return Code(self.reference((file, name)), is_number=True, known=file.constants[name])

    def _reaches(self, wanted: File) -> bool:
        seen, pending = set[File](), [self.file]
        while pending and wanted not in seen:
            found = set(pending.pop().imports.values()) - seen
            seen |= found
            pending += found
        return wanted in seen


def tensors_in(code: Code, type: Type, names: Names) -> Iterator[tuple[Code, Tensor]]:
    """The tensors that a value holds itself, and then the leaves of its trees."""
    parts = [(code, type)]
    for code, type in parts:
        if isinstance(type, Tensor):
            yield code, type
        elif isinstance(type, types.Tuple):
            parts += [(code.then(f"[{n}]"), item) for n, item in enumerate(type.items)]
    for code, type in parts:
        if isinstance(type, Params):
            for path, leaf in trees.leaves(type.tree, names):
                yield trees.leaf_of(code, path), leaf


def lengths_of(code: Code, tensor: Tensor) -> Iterator[tuple[Code, Dim]]:
    first = -len(tensor.axes) if tensor.prefix else 0
    for n, axis in enumerate(tensor.axes, first):
        yield code.then(f".shape[{n}]"), axis.length


class Surroundings:
    """The dimensions, dtype and device of one function. Each is found when it is first wanted:
    in the formals if they tell it, and else as a further, keyword-only formal.
    """

    def __init__(
        self, unit: Unit, function: Function, space: Namespace, formals: Sequence[tuple[Code, Type]]
    ) -> None:
        self._space = space
        self.keywords: dict[str, str] = {}
        self.prologue: list[str] = []
        own = function.module.dims.values() if function.module else ()
        self._known = {variable: Code(f"self.{unit.names.of[variable]}") for variable in own}
        ordered = sorted(formals, key=lambda formal: isinstance(formal[1], Params))
        self._tensors = [t for code, type in ordered for t in tensors_in(code, type, unit.names)]
        self._lengths: dict[str, Equation] = {}
        pending: list[Equation] = [n for t in self._tensors for n in lengths_of(*t) if n[1].terms]
        pending += [(windows, windows.count) for windows in function.windows]
        while solvable := next(filter(self._is_solvable, pending), None):
            self._lengths[self._unknown(solvable[1])[0]] = solvable

    def _is_solvable(self, equation: Equation) -> bool:
        source, form = equation
        is_ready = isinstance(source, Code) or all(map(self.tells, list(source)[1:]))
        return is_ready and len(self._unknown(form)) == 1

    def _count(self, windows: Windows) -> Code:
        def spelled(dim: Dim) -> Code:
            return linear(dim, self.variable)

        if windows.room is None:
            reach = binary(spelled(windows.size - 1), "*", spelled(windows.dilation))
            room = binary(spelled(windows.length - 1), "-", reach)
        else:
            room = spelled(windows.room)
        return binary(binary(room, "//", spelled(windows.stride)), "+", number(1))

    def _unknown(self, dim: Dim) -> list[str]:
        return [v for v in dim.variables if v not in self._known and v not in self._lengths]

    def tells(self, dim: Dim) -> bool:
        """Whether `dim` is known without a further formal."""
        return not self._unknown(dim)

    def variable(self, variable: str) -> Code:
        if variable not in self._known:
            name = types.name_of(variable).lstrip("?")
            if variable in self._lengths:
                source, form = self._lengths[variable]
                length = source if isinstance(source, Code) else self._count(source)
                value = self.solve(variable, length, form)
                self._known[variable] = Code(self._space.claim(name))
                self.prologue.append(f"{self._known[variable]} = {value}")
            else:
                self._known[variable] = Code(self.keyword(variable, name))
        return self._known[variable]

    def solve(self, variable: str, length: Code, form: Dim) -> Code:
        """`variable`, given that `form` is `length`."""
        inverse = 1 / Fraction(form.coefficient(variable))
        value = (Dim.of("") - form.substitute({variable: 0})) * inverse
        return linear(value, lambda other: self.variable(other) if other else length)

    def keyword(self, key: str, name: str | None = None) -> str:
        if key not in self.keywords:
            self.keywords[key] = self._space.claim(name or key)
            if key == DTYPE:
                name = self.keywords[key]
                self.prologue.append(f"{name} = {name} or torch.get_default_dtype()")
        return self.keywords[key]

    @property
    def real(self) -> Code | None:
        """A real tensor whose dtype and device new ones take."""
        return next((code for code, tensor in self._tensors if tensor.kind == "real"), None)

    @property
    def dtype(self) -> str:
        return f"{self.real}.dtype" if self.real else self.keyword(DTYPE)

    @property
    def device(self) -> str:
        return f"{self._tensors[0][0]}.device" if self._tensors else self.keyword(DEVICE)

    def prefix(self) -> str | None:
        """The lengths of `...`."""
        for code, tensor in self._tensors:
            if tensor.prefix:
                return f"*{code}.shape" + f"[:-{len(tensor.axes)}]" * bool(tensor.axes)
        return None

    def filled(self, shape: str, value: Code) -> Code:
        if self.real:
            return self.real.then(f".new_full({shape}, {value})")
        arguments = shape, value, f"dtype={self.dtype}", f"device={self.device}"
        return Code(f"torch.full({listed(arguments)})")
