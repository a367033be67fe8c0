"""The C that calls a host function: its table, its place in the arena, and its checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from presk.dialects.kernel.program import artifact_fields, only_host
from presk.driver.compilation import Compilation
from presk.export.c.code import Code
from presk.numerics.buffers import MAX_LENGTH, SCRATCH_ALIGNMENT, Buffer
from presk.numerics.realization import parse_realization
from presk.passes.kernel.lifetimes import live_buffers
from presk.runtime import arena
from presk.runtime.artifact import Artifact
from presk.support.diagnostics import error
from presk.support.dims import Dim
from presk.support.hyperparameters import Number
from presk.support.signature import Signature
from presk.targets.c.names import comment, real, string

TYPES = {
    **{"f64": "double", "f32": "float", "bf16": "uint16_t", "f16": "uint16_t"},
    **{"i32": "int32_t", "i8": "uint8_t"},
}
_OPERATIONS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}"},
    **{"neg": "-{}", "pow": "pow({}, {})"},
}
Dims = Mapping[str, int]


def largest_size(buffer: Buffer, extremes: Sequence[Dims]) -> int:
    """Lengths are linear, so each is longest at one of the extremes."""
    lengths = [max(each) for each in zip(*(buffer.lengths(dims) for dims in extremes))]
    if (longest := max(lengths, default=0)) > MAX_LENGTH:
        raise error("E7001", f"the length {longest:,} is over the limit of {MAX_LENGTH:,}")
    return replace(buffer, shape=tuple(map(Dim.of, lengths))).size({})


def placed(
    buffers: Sequence[Buffer], roles: tuple[str, ...], extremes: Sequence[Dims]
) -> tuple[dict[int, int], int]:
    """The offsets of those with these roles, by their numbers, and the bytes that they take."""
    own = {n: buffer for n, buffer in enumerate(buffers) if buffer.role in roles}
    sizes = [largest_size(buffer, extremes) for buffer in own.values()]
    alignment = SCRATCH_ALIGNMENT if "scratch" in roles else arena.LINE
    offsets, total = arena.place(sizes, [buffer.lifetime for buffer in own.values()], alignment)
    return dict(zip(own, offsets)), arena.padded(total)


class Call:
    """`extremes` bound the dimensions that it will be run at."""

    def __init__(self, code: Code, compilation: Compilation) -> None:
        realize = compilation.options.realize
        parse_realization(realize).require_native()
        self.signature, self._name = compilation.signature, code.name
        self.artifact = Artifact(b"", *artifact_fields(compilation.kernel))
        if parse_realization(realize).codes:
            self.artifact = replace(self.artifact, realize=realize)
        self.symbol, self.definition = code.host(compilation.kernel)
        self._live = live_buffers(only_host(compilation.kernel))
        self.shared = self.each = 0
        self._places: dict[int, str] = {}

    def place(self, extremes: Sequence[Dims]) -> None:
        """Results and temporaries start the arena. Each worker's scratch follows them."""
        shared, self.shared = placed(self._live, ("temporary", "result"), extremes)
        scratch, self.each = placed(self._live, ("scratch",), extremes)
        self._places = {n: f"arena->base + {offset}" for n, offset in shared.items()}
        for n, offset in scratch.items():
            self._places[n] = f"arena->base + {self.shared} + {offset} * workers"

    @property
    def results(self) -> list[tuple[Buffer, str]]:
        """Each with its address."""
        buffers = enumerate(self.artifact.buffers)
        return [(b, f"({self._places[n]})") for n, b in buffers if b.role == "result"]

    def numbers(self, fixed: Mapping[str, Number], given: Mapping[str, str]) -> list[str]:
        """Statements that compute the injected arguments, of which `given` are C's doubles."""
        formats = {buffer.name: buffer.format for buffer in self.artifact.with_role("input")}
        lines, values = _steps(self.signature, fixed, given)
        for n, (name, step) in enumerate(self.signature.injections):
            kind = TYPES[formats[name]]
            lines.append(f"const {kind} number{n} = ({kind}){values[step]};")
        return lines

    def run(self, dims: Mapping[str, str], arguments: Mapping[str, str], fails: bool) -> list[str]:
        """Statements after `numbers`. `arguments` are addresses, by the names of the buffers."""
        injected = {name: f"&number{n}" for n, (name, _) in enumerate(self.signature.injections)}
        checks, upper = self.artifact.with_role("check"), self._name.upper()
        words = [f"PSK_N({dims[name]}), {comment(name)}" for name, _ in self.artifact.dims]
        flags = (f"failed + {n}" for n in range(len(checks)))
        for n, buffer in enumerate(self.artifact.buffers):
            if n in self._places or buffer.role == "check":
                words.append(f"PSK_P({self._places.get(n) or next(flags)}),")
            else:
                address = injected.get(buffer.name) or arguments[buffer.name]
                words.append(f"PSK_P({address})," + f" {comment(buffer.name)}" * (" " in address))
        workers = f"psk_workers(arena, PSK_{upper}_SHARED, PSK_{upper}_EACH)"
        return [
            f"const int64_t workers = {workers};",
            f"if (!workers) {refusal('PSK_SMALL_ARENA', fails)}",
            *[f"char failed[{len(checks)}] = {{0}};"] * bool(checks),
            "const psk_word table[] = {",
            *(f"    {word}" for word in words or ["PSK_N(0)"]),
            "};",
            f"psk_call({self.symbol}, table, (int)workers);",
            *(
                f"if (failed[{n}]) {refusal(string(check.name), True, bool(check.values))}"
                for n, check in enumerate(checks)
            ),
        ]


def refusal(message: str, returns: bool = True, is_overflow: bool = False) -> str:
    status = "PRESK_OVERFLOW" if is_overflow else "PRESK_INVALID"
    return f"return psk_fail(arena, {status}, {message});" if returns else f"psk_stop({message});"


def function(head: str, statements: Sequence[str]) -> str:
    return f"{head} {{\n" + "".join(f"  {line}\n" for line in statements) + "}\n"


def arena_macros(name: str, calls: Sequence[Call], workers: int) -> str:
    upper, each = name.upper(), max(SCRATCH_ALIGNMENT, *(call.each for call in calls))
    return (
        "/* The arena's size. A call uses as many threads as its arena has room for. */\n"
        f"#define PRESK_{upper}_ARENA PRESK_{upper}_ARENA_FOR({workers})\n"
        f"#define PRESK_{upper}_ARENA_FOR(threads) "
        f"(PSK_{upper}_SHARED + (threads) * PSK_{upper}_EACH)\n"
        f"#define PSK_{upper}_SHARED ((size_t){max(call.shared for call in calls)})\n"
        f"#define PSK_{upper}_EACH ((size_t){each})\n"
    )


def _steps(
    signature: Signature, fixed: Mapping[str, Number], given: Mapping[str, str]
) -> tuple[list[str], dict[int, str]]:
    """Each step is `volatile`, so that no compiler fuses it with the next."""
    known, lines, values = signature.evaluate(fixed), list[str](), dict[int, str]()
    needed = {step for _, step in signature.injections}
    for n in reversed(range(len(known))):
        needed.update(signature.steps[n].operands if n in needed else ())
    varying = set[int]()
    for n, step in ((n, signature.steps[n]) for n in sorted(needed)):
        if isinstance(step.value, str) and step.value in given:
            values[n] = given[step.value]
        elif varying.intersection(step.operands):
            text = _OPERATIONS[step.operation].format(*(values[k] for k in step.operands))
            lines.append(f"const volatile double step{n} = {text};")
            values[n] = f"step{n}"
        else:
            values[n] = f"({real(float(known[n]))})"
            continue
        varying.add(n)
    return lines, values
