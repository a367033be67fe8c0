"""`--serve`: a script that generates token ids, for a program's block or for a language model."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from presk.export.pytorch.subject import WEIGHTS, Subject
from presk.frontend.program import Function
from presk.frontend.types import Instance, Params
from presk.serve.generator import Generator
from presk.support.diagnostics import UsageError
from presk.support.signature import SERVED_ENTRY, TensorSpec, TreeSpec
from presk.targets.torch import scripts
from presk.targets.torch.code import Code, listed
from presk.targets.torch.context import Interface
from presk.targets.torch.spelling import linear

if TYPE_CHECKING:
    from presk.export.folder import Content

_HEAD = "next_token(weights, context, temperature, dims)"


def generation_function(subject: Subject) -> Function | None:
    """None for a model, whose forward function gives logits."""
    return (subject.block("inference") or {}).get("generate")


def serving_files(subject: Subject) -> dict[str, Content]:
    block, sources = subject.block("inference"), subject.sources
    is_model = block is None and subject.target.entry is not None
    generator = _of_logits(subject) if is_model else _of_block(subject)
    signature, function = generator.signature, subject.function(generator.signature)
    tree = function.formals[0].type
    assert isinstance(tree, Params) and isinstance(tree.tree, Instance)
    module, interface = tree.tree.module, sources.interfaces[function]
    imports = [subject.model_import(module), scripts.import_as(sources, function, "choose")]
    if sources.greedy is None:
        imports[1] = scripts.import_as(sources, function, "forward")
        body = _sampling(generator, interface)
    else:
        imports.append(scripts.import_as(sources, function, "choose_greedily", sources.greedy.name))
        body = _choosing(generator, interface, sources.greedy)
    constructor = scripts.constructor_names(module)
    needed = [*generator.context.bound.variables, *scripts.dimension_names(interface).values()]
    time, temperature = generator.time, generator.temperature
    default = temperature.default if temperature else None
    settings = scripts.settings(
        CONSTRUCTOR=tuple(constructor),
        NEEDED=tuple(needed),
        DIMENSIONS=subject.given_dims((*constructor, *needed)) | generator.batch_of_one,
        LAYOUT=scripts.layout(generator.tree, sources.names),
        WEIGHTS=_weights(subject, (block or {}).get("weights")),
        TEMPERATURE=1.0 if default is None else float(default),
        TIME=time,
        LENGTH_STEP=int(generator.length.coefficient(time or "")),
        LENGTH_OFFSET=int(generator.length.offset),
        LONGEST=generator.longest,
        TAKES_SHORT_PROMPTS=generator.has_rows_by_position,
    )
    size = linear(generator.context.bound, lambda name: Code(f"dims[{name!r}]"))
    vocabulary = scripts.definition("vocabulary(dims)", [f"return {size}"])
    subject.trees.insert(0, signature.formals[0])
    text = scripts.blocks(settings, vocabulary, scripts.definition(_HEAD, body))
    return {"serve.py": scripts.filled("serve.py", imports="\n".join(imports), settings=text)}


def _of_block(subject: Subject) -> Generator:
    generator = Generator.of(subject.compilation(SERVED_ENTRY, scores=True).signature)
    dims = tuple(generator.batch_of_one.items())
    fixed = subject.compilation(SERVED_ENTRY, scores=True, dims=dims).signature
    return replace(generator, signature=fixed)


def _of_logits(subject: Subject) -> Generator:
    signature = subject.compilation(subject.target.entry or "").signature
    match [formal.spec for formal in signature.formals], signature.result:
        case [TreeSpec() as tree, TensorSpec(kind="idx", axes=[_, _]) as ids], TensorSpec() as out:
            if len(out.axes) == 3 and out.axes[2][1] == ids.bound:
                return Generator(signature, tree, None, ids, ())
    raise UsageError(f"--serve needs a language model, and {subject.request.program} is none")


def _call(name: str, generator: Generator, interface: Interface, temperature: str) -> str:
    arguments = ["weights", *["None"] * (generator.key is not None), "context"]
    for number in generator.numbers:
        arguments.append(
            temperature if number is generator.temperature else scripts.default_of(number)
        )
    return f"{name}({listed([*arguments, *scripts.keywords(interface, 'dims')])})"


def _choosing(generator: Generator, drawn: Interface, greedy: Interface) -> list[str]:
    return [
        "if temperature == 0:",
        f"    return {_call('choose_greedily', generator, greedy, '1.0')}",
        f"return {_call('choose', generator, drawn, 'temperature')}",
    ]


def _sampling(generator: Generator, forward: Interface) -> list[str]:
    return [
        f"logits = {_call('forward', generator, forward, '')}[0, -1]",
        "if not logits.isfinite().all():",
        '    raise Refusal("the scores hold inf or nan")',
        "if temperature == 0:",
        "    return len(logits) - 1 - logits.flip(0).argmax()  # the last of equal maxima",
        "return torch.multinomial(torch.softmax(logits / temperature, 0), 1)",
    ]


def _weights(subject: Subject, named: str | None) -> tuple[str, ...]:
    """Where the script looks: for what train.py saved, then for what `presk train` did."""
    own = (WEIGHTS,) * subject.has_weights
    if named is None:
        return own
    stem = named.removesuffix(".psk.d")
    near = subject.beside_the_source(stem)
    return f"{near}.pt", *own, f"{near}.psk.d", os.path.abspath(f"{stem}.psk.d")
