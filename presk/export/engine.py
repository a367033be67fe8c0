"""`presk export --target engine`: a decoder as the tables and images of one build."""

from __future__ import annotations

from dataclasses import replace

from presk.chips.engine import EngineShim, chip_name
from presk.driver.engine import EngineOptions, compile_engine
from presk.driver.options import Options
from presk.engine.build import load_build
from presk.export import Request
from presk.export.folder import Files
from presk.models.decoder import open_decoder
from presk.numerics.certificates import other_bits
from presk.numerics.pipeline import STANDARD
from presk.numerics.realization import GroupedQuantizer, parse_realization
from presk.support.diagnostics import UsageError
from presk.targets.engine import emit_engine
from presk.tune.budget import budget_of
from presk.tune.certificate import stored_in


def export(request: Request) -> Files:
    flags, realize = request.flags, request.flags["realize"] or "f32"
    budget = budget_of(flags)
    build = load_build("small" if flags["build"] is None else flags["build"])
    if budget is not None and flags["quantize"]:
        raise UsageError("a budget chooses the formats; give it or --quantize")
    if budget is None and flags["tokenizer"]:
        raise UsageError("--tokenizer reads calibration text, and needs a budget")
    chip = chip_name(build.name, int(flags["knobs"] or _knobs_of(realize)))
    options = Options(flags["entry"], flags["dims"], realize=realize, chip=chip)
    options = replace(options, inserted=flags["inserted"])
    compilation, weights = open_decoder(request.target, options, flags["seed"], request.note)
    own = EngineOptions(flags["quantize"], flags["sequences"], flags["greedy"])
    if budget is not None:
        from presk.serve.source import Settings
        from presk.tune.engine import EngineSubject

        # What no choice of formats can mend is refused before minutes of solving.
        compile_engine(compilation, replace(own, quantize="int4"))
        settings = Settings(flags["entry"], threads=flags["threads"])
        subject = EngineSubject(request.target, settings, compilation, weights, flags["tokenizer"])
        assert request.solve is not None
        realize = request.solve(subject, replace(budget, seed=flags["seed"]))
        compilation = compilation.with_options(realize=realize)
    module = compile_engine(compilation, own)
    request.warn(compilation.program.warnings)
    if (how := parse_realization(realize)).order != STANDARD:
        request.note("the realization's `order` is not used: the engine adds in its own")
    certificate, bits = stored_in(realize), EngineShim(chip).bits()
    differs = flags["quantize"] or other_bits(how.certified, options.bit_flags)
    differs = differs or weights.uncertified(realize)
    if certificate is not None and (differs or certificate.get("chip") != bits):
        request.note("the realization's certificate is for other bits than these, and is left out")
        certificate = None
    return emit_engine(module, weights, certificate)


def _knobs_of(realize: str) -> int:
    stated = parse_realization(realize).quant.values()
    bits = {each.activations for each in stated if isinstance(each, GroupedQuantizer)}
    return 8 if bits == {8} else 12
