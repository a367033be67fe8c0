"""`--conformance-entry E`: the reference's result for seeded inputs, and a test against it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from presk.api.entry import Interpreted
from presk.api.printing import Printer
from presk.dialects.core.draws import SampleOp
from presk.dialects.core.structure import GradientOp
from presk.dialects.syntax import span_of
from presk.driver.compilation import Compilation
from presk.export.pytorch.subject import Subject, as_json
from presk.frontend.program import Function
from presk.io.values import atoms, is_tree
from presk.support import keys
from presk.support.diagnostics import UsageError, error
from presk.support.seeded import Values, draw_inputs
from presk.support.signature import Formal, Signature, Spec, leaves
from presk.targets.torch import scripts
from presk.targets.torch.code import listed, template

if TYPE_CHECKING:
    from presk.export.folder import Content

_PRINTER = Printer(17, {})
_PERTURBATION = 0.1
_OWN_DRAWS = "PyTorch draws other numbers than Presk"


def encoded(spec: Spec, values: list[Any]) -> Any:
    return _PRINTER.json(spec, values)


def encoded_inputs(formals: tuple[Formal, ...], values: Values) -> dict[str, Any]:
    return {f.name: encoded(f.spec, [values[a.name] for a in atoms(f.spec)]) for f in formals}


def test_file(
    subject: Subject, formals: tuple[Formal, ...], result: Spec, imports: str, *parts: str
) -> str:
    """`parts` are further settings, then functions."""
    settings = scripts.settings(
        FORMALS={formal.name: scripts.form(formal.spec) for formal in formals},
        RESULT=scripts.form(result),
        RENAMED=scripts.renamed(subject.sources.names),
    )
    return scripts.filled(
        "test_conformance.py",
        imports=imports,
        settings=f"{settings}\n{parts[0]}",
        tests=scripts.blocks(*parts[1:]),
    )


def conformance_files(subject: Subject, entry: str, is_graph: bool) -> dict[str, Content]:
    compilation = subject.compilation(entry, dims=tuple(subject.given_dims(subject.dims).items()))
    signature = compilation.signature
    function = subject.function(signature) if signature.kind == "function" else None
    if is_graph and (function is None or function.module is None):
        message = f"--mode graph needs a module's function, and `{signature.entry}` is none"
        raise UsageError(message)
    _refuse_draws(compilation)
    reference = Interpreted(compilation)
    reference.prepare()
    reference.admit({})

    def expected(values: Values) -> Any:
        return encoded(signature.result, reference.run(values, {}).values)

    values = _inputs(subject, signature)
    files: dict[str, Content] = {
        "conformance/inputs.json": as_json(encoded_inputs(signature.formals, values)),
        "conformance/expected.json": as_json(expected(values)),
    }
    tests = [template("test_function.py")]
    if not subject.has_weights and (changed := _perturbed(signature, values)):
        case = {"inputs": encoded_inputs(signature.formals, changed), "expected": expected(changed)}
        files["conformance/perturbed.json"] = as_json(case)
        tests.append(template("test_perturbed.py"))
    if is_graph:
        has_derivatives = any(isinstance(op, GradientOp) for op in compilation.flat.walk())
        settings = scripts.settings(HAS_DERIVATIVES=has_derivatives)
        files["export.py"] = scripts.filled("export.py", settings=settings)
        tests.append(template("test_onnx.py"))
    parts = _calling(subject, signature, function) if function else _stepping(subject, signature)
    test = test_file(subject, signature.formals, signature.result, *parts, *tests)
    return {"test_conformance.py": test, **files}


def _refuse_draws(compilation: Compilation) -> None:
    signature = compilation.signature
    message = f"`{signature.entry}` cannot be a conformance entry"
    if signature.kind == "initializer":
        raise error("E8001", f"{message}: {_OWN_DRAWS}")
    if signature.kind == "optimizer" and signature.entry.endswith(".init"):
        advice = f"use `{signature.entry.removesuffix('init')}step`"
        raise error("E8001", f"{message}: PyTorch's optimizer makes its own state", help=advice)
    for op in compilation.flat.walk():
        if isinstance(op, SampleOp):
            advice = "name a function that returns the logits"
            raise error("E8001", f"{message}: {_OWN_DRAWS}", span_of(op), help=advice)


def _inputs(subject: Subject, signature: Signature) -> Values:
    given: Values = {}
    if subject.has_weights and signature.formals and is_tree(signature.formals[0].spec):
        subject.trees.append(signature.formals[0])
        given = subject.weights(signature.formals[0], {})
    return given | draw_inputs(signature, subject.request.flags["seed"], {}, given)


def _perturbed(signature: Signature, values: Values) -> Values | None:
    """With noise on the parameters that start as zeros or ones, if there are any."""
    if signature.kind != "function":
        return None
    changed: Values = {}
    for number, leaf in enumerate(x for formal in signature.formals for x in leaves(formal.spec)):
        if leaf.initializer and leaf.initializer.kind in ("zeros", "ones"):
            start = values[leaf.name]
            noise = keys.normals(keys.child(keys.key(0), number), start.size)
            changed[leaf.name] = (start.ravel() + noise * _PERTURBATION).reshape(start.shape)
    return values | changed if changed else None


def _calling(subject: Subject, signature: Signature, function: Function) -> list[str]:
    sources = subject.sources
    interface = sources.interfaces[function]
    dims = {d.name: d.value for d in signature.dims if d.value is not None}
    if function.module is None:
        keywords = scripts.keywords(interface, dims, dtype="torch.float64")
        call = [f"return entry({listed(['*arguments', *keywords])})"]
        imports = scripts.import_as(sources, function, "entry")
        return [imports, "", scripts.definition("evaluate(*arguments)", call)]
    keywords = scripts.keywords(interface, dims, dtype="dtype")
    method = "model" if interface.name == "forward" else f"model.{interface.name}"
    call = [f"return {method}({listed(['*arguments', *keywords])})"]
    evaluate = [
        "model = Model(*DIMENSIONS).double()",
        "model.load_state_dict(weights)",
        "return call(model, arguments, torch.float64)",
    ]
    arguments = [dims.get(name, 1) for name in scripts.constructor_names(function.module)]
    return [
        subject.model_import(function.module),
        scripts.settings(DIMENSIONS=tuple(arguments)),
        scripts.definition("call(model, arguments, dtype)", call),
        scripts.definition("evaluate(weights, *arguments)", evaluate),
    ]


def _stepping(subject: Subject, signature: Signature) -> list[str]:
    title, _, member = signature.entry.partition(".")
    configs = subject.program.main.configs
    fields = next(c.fields for c in configs if (c.kind, c.title) == ("optimizer", title))
    rate = ["return torch.tensor(rate(t, total), dtype=torch.float64)"]
    is_step = member == "step"
    return [
        "",
        scripts.optimizer_settings(fields),
        template("optimizer.py"),
        template("evaluate_step.py") if is_step else scripts.definition("evaluate(t, total)", rate),
    ]
