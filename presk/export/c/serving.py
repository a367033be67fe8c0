"""`--serve`: the steps that choose a token, the packed weights, and `generate.c`."""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction

from presk.driver.compilation import Compilation
from presk.export import Request
from presk.export.c.calls import Call, arena_macros, function
from presk.export.c.code import Code
from presk.export.c.project import project, realization_name
from presk.export.c.tensors import Leaf, PackedFile, leaf_table
from presk.export.c.tokenizer import UnsupportedError, tokenizer_tables
from presk.export.folder import Content
from presk.numerics.buffers import SCALES, Buffer
from presk.numerics.formats import Float
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES
from presk.numerics.realization import parse_realization
from presk.runtime.arena import padded
from presk.runtime.threads import MAX_THREADS, default_threads
from presk.serve.sampling import Sampling
from presk.serve.server import Server, Stopping, serves_logits
from presk.serve.source import Settings
from presk.support import step
from presk.support.diagnostics import NotCausalError, PreskError, UsageError, error
from presk.support.dims import Dim
from presk.support.signature import leaves
from presk.targets.c import runtime_file
from presk.targets.c.names import real, string
from presk.tune.certificate import stored_in, summary
from presk.tune.subjects import serving_budget, subject_of

_RUNTIME = ("presk_serve.h", "presk_serve.c", "presk_tokenizer.h", "presk_tokenizer.c")
_MESSAGES = ("\ue000", " A\n<b> ")
_CHECKED_TOKENS = 8


class ServingExport:
    def __init__(self, request: Request, code: Code) -> None:
        self._request, self._code, flags = request, code, request.flags
        for flag in ("no_exact", "straight_line"):
            if flags[flag]:
                raise UsageError(f"--serve takes no --{flag.replace('_', '-')}")
        if flags["remat"] != "store":
            raise UsageError("--serve takes no --remat")
        dims = dict(flags["dims"])
        shortened = dims.pop(_time_of_logits(request), None) if dims else None
        self._settings = Settings(
            flags["entry"],
            tuple(dims.items()),
            realize=flags["realize"],
            chip=code.native_chip,
            threads=flags["threads"],
            inserted=flags["inserted"],
            warn=request.warn,
        )
        self._server = Server(request.target, self._settings, flags["tokenizer"])
        self._model = self._server.source.standalone()
        self._bound_context(shortened)
        self._solve()
        options = self._model.options
        self._compilation = Compilation(
            request.target.path, replace(options, chip=code.chip or options.chip)
        )
        code.begin(self._compilation.signature.entry)
        self._packed, self._calls, self._parts = PackedFile(), list[Call](), list[str]()
        self._cache_bytes, self._piece, self._longest_past = 0, step.PIECE, self._capacity

    def _solve(self) -> None:
        request, tokenizer = self._request, self._request.flags["tokenizer"]
        noting = replace(self._settings, note=request.note)
        budget = serving_budget(request.target, noting, request.flags)
        if budget is not None and request.solve is not None:
            subject = subject_of(request.target, self._settings, tokenizer, serving=True)
            realize = request.solve(subject, budget)
            self._settings = replace(self._settings, realize=realize, warn=lambda _: None)
            self._server = Server(request.target, self._settings, tokenizer)
            self._model = self._server.source.standalone()

    def _bound_context(self, shortened: int | None) -> None:
        model, source = self._model, self._server.source
        time = next(iter(model.length.variables), "")
        longest = source.window or source.limit
        given = shortened if longest else dict(self._request.flags["dims"]).get(time)
        if given is not None:
            given = int(model.length.evaluate({time: given}))
            if longest and given > longest:
                raise error("E7001", f"{source.name} has a context of {longest}, not of {given}")
        elif longest and source.window is None and time in dict(self._settings.dims):
            self._request.note(f"--dim {time} is not used: the context grows to its bound")
        if not (longest := longest if given is None else given):
            message = f"the context of {source.name} has no length, and C needs the cache's size"
            raise error("E8009", message, help=f"give --dim {time}=N, or a bound: dim {time} <= N")
        if (shortest := self._allowed_from(range(model.shortest, longest + 1))) is None:
            message = f"`{model.signature.entry}` is not defined at every length up to {longest}"
            raise error("E8009", message)
        self._shortest, self._longest = shortest, longest
        self._capacity = padded(longest, step.PAST_STEP)

    def _allowed_from(self, lengths: range) -> int | None:
        """The first that is allowed, if all after it are.

        Each condition is linear: two neighbours that meet it leave no gap among the others.
        """
        if not lengths or not self._allows(lengths[-1]):
            return None
        if lengths[1:] and self._allows(lengths[-2]):
            return lengths[bisect_left(lengths, True, key=self._allows)]
        return None if any(map(self._allows, lengths[:-1])) else lengths[-1]

    def _dims_at(self, length: int) -> dict[str, int]:
        form = self._model.length
        time = {name: int((length - form.offset) // c) for name, c in form.terms}
        return {**self._model.batch, **time}

    def _allows(self, length: int) -> bool:
        dims = self._dims_at(length)
        try:
            self._model.signature.check_dims(dims)
        except PreskError:
            return False
        return self._model.length.evaluate(dims) == length and min(dims.values(), default=0) >= 0

    # The steps

    def _steps(self) -> dict[str, list[str]]:
        """Those that extend the cache and those that take the whole context; the greedy second."""
        model, steps = self._model, {"cached": ["NULL"] * 2, "whole": ["NULL"] * 2}
        choices = (False, True) if model.chooses else (False,)
        is_cached = bool(model.length.terms) and self._shortest != self._server.source.window
        try:
            if is_cached:
                steps["cached"] = [self._step(True, greedy) for greedy in choices]
        except NotCausalError as refusal:
            if model.must_cache:
                raise
            cause, is_cached = refusal.diagnostics[0].message, False
            self._request.note(f"recomputing the context for each token: {cause}")
        self._is_cached = is_cached
        if not is_cached or self._server.source.window is not None:
            steps["whole"] = [self._step(False, greedy) for greedy in choices]
        return {kind: (names * 2)[:2] for kind, names in steps.items()}

    def _step(self, cached: bool, greedy: bool) -> str:
        model, options = self._model, self._model.options
        fixed = (*options.dims, *model.batch.items())
        changes = {"cached": cached, "greedy": greedy, "dims": tuple(dict(fixed).items())}
        call = Call(self._code, self._compilation.with_options(**changes))
        longest = self._dims_at(self._longest)
        places = self._packed.add(call.artifact, model.weights, longest, model.by_position)
        addresses = {name: f"(const char *)rows->in->weights + {at}" for name, at in places.items()}
        addresses |= {model.ids: "rows->ids", model.key or "": "&rows->in->key"}
        dims = {name: str(value) for name, value in longest.items()}
        (self._extending if cached else self._recomputing)(call, dims, addresses)
        temperature = {model.temperature: "rows->in->temperature"} if model.temperature else {}
        lines = call.numbers(model.numbers, temperature) + call.run(dims, addresses, True)
        results = call.results
        if model.chooses:
            lines.append(f"if (rows->picked) out->token = *(int32_t *)(void *){results.pop(0)[1]};")
        lines.append("out->scores = NULL, out->score_count = out->score_bytes = 0;")
        for buffer, address in results[:1]:
            size, vocab = STORAGE_BYTES[buffer.format], self._server.source.vocab
            count = " * ".join(["(int64_t)1", *(_in_c(length, dims) for length in buffer.shape)])
            if not model.chooses and not cached:
                address, count = f"{address} + (rows->count - 1) * {vocab * size}", str(vocab)
            lines[-1:] = [
                f"out->scores = {address};",
                f"out->score_count = {count}, out->score_bytes = {size};",
            ]
        name = f"psk_{self._code.name}_{'cached' if cached else 'whole'}{'_greedy' * greedy}"
        head = f"static int {name}(presk_arena *arena, const psk_rows *rows, presk_serve_out *out)"
        self._calls.append(call)
        self._parts += [call.definition, function(head, [*lines, "return PRESK_OK;"])]
        return name

    def _extending(self, call: Call, dims: dict[str, str], addresses: dict[str, str]) -> None:
        most = {**self._dims_at(self._longest), step.SEQUENCES: 1, step.CAPACITY: self._capacity}
        bounds = {name: int(bound.evaluate(most)) for name, bound in call.artifact.dims if bound}
        self._piece = min(step.PIECE, self._longest, bounds.get(step.ROWS, step.PIECE))
        self._longest_past = min(self._capacity, bounds.get(step.PAST, self._capacity))
        most |= {step.ROWS: self._piece, step.PICKED: 1, step.PAST: self._longest_past}
        call.place([most, most | {step.ROWS: 1, step.PICKED: 0, step.PAST: 1}])
        dims |= {step.SEQUENCES: "1", step.CAPACITY: str(self._capacity)}
        dims |= {step.ROWS: "rows->count", step.PICKED: "rows->picked", step.PAST: "rows->past"}
        addresses |= {
            name: f"rows->{name[1:]}" for name in (step.SLOTS, step.POSITIONS, step.PICKS)
        }
        end = 0
        for buffer in call.artifact.with_role("state"):
            addresses[buffer.name] = f"(char *)rows->in->cache + {end}"
            end += padded(buffer.size(most), 4096)
        self._cache_bytes = max(self._cache_bytes, end)

    def _recomputing(self, call: Call, dims: dict[str, str], _: dict[str, str]) -> None:
        form = self._model.length
        if not self._is_cached and not all(map(self._shrinks, call.artifact.buffers)):
            self._shortest = self._longest
        call.place([self._dims_at(self._shortest), self._dims_at(self._longest)])
        for name, coefficient in form.terms:
            solved = (Dim.of("count") - form.offset) * Fraction(1, coefficient)
            dims[name] = _in_c(solved, {"count": "rows->count"})

    def _shrinks(self, buffer: Buffer) -> bool:
        """Whether a shorter context finds its part of a parameter at the start of the whole."""
        if buffer.name not in self._model.by_position:
            return True
        return buffer.layout == ROW_MAJOR and not any(dim.terms for dim in buffer.shape[1:])

    # The files

    def _checkpoint(self) -> list[Leaf]:
        """How C packs another checkpoint of the program, unless only presk can."""
        model, places = self._model, self._packed.places
        realization = parse_realization(model.options.realize)
        given = parse_realization(self._settings.realize or "f32")
        is_calibrated = given.codes or any(buffer.has_groups for buffer in places)
        if self._request.target.model or is_calibrated or given.quant != realization.quant:
            return []
        scales = {(b.name, b.layout): b for b in places if b.name.endswith(SCALES)}
        rows = []
        for spec in leaves(model.signature.formals[0].spec):
            rounding = realization.at_rest(spec.name) or realization.default
            for buffer in (buffer for buffer in places if buffer.name == spec.name):
                own = scales.get((spec.name + SCALES, buffer.layout))
                format = rounding if isinstance(rounding, Float) else None
                rows.append(
                    Leaf(buffer, str(places[buffer]), own, str(own and places[own]), format)
                )
        return rows

    def _tokenizer(self) -> tuple[dict[str, object], dict[str, Content]]:
        tokenizer, file = self._server.tokenizer, PackedFile()
        if tokenizer is None:
            return {"no_tokenizer": string("the model has no tokenizer")}, {}
        try:
            file.append(tokenizer_tables(tokenizer))
        except UnsupportedError as reason:
            self._request.note(f"`generate` takes token ids only: {reason}")
            return {"no_tokenizer": string(str(reason))}, {}
        return {"tokenizer": file.finish(), **self._chat()}, {"tokenizer.bin": file.write}

    def _chat(self) -> dict[str, object]:
        """The template, if all that it does to a message is to put it between two texts."""
        model = self._request.target.model or self._request.target.family
        if model is None or not model.has_chat_template:
            return {}
        try:
            marked, other = (
                model.chat_prompt([{"role": "user", "content": text}]) for text in _MESSAGES
            )
        except PreskError:
            marked = other = ""
        before, _, after = marked.partition(_MESSAGES[0])
        if other != before + _MESSAGES[1] + after or "\0" in marked:
            self._request.note("`generate` takes no --chat: the template changes the message")
            return {}
        return {"chat": f"{{{string(before)}, {string(after)}}}"}

    def _description(self, steps: dict[str, list[str]], more: dict[str, object]) -> str:
        name, model, source = self._code.name, self._model, self._server.source
        hub = self._request.target.model or self._request.target.family
        ends = sorted(
            token for token in (hub.end_tokens if hub else ()) if 0 <= token < source.vocab
        )
        array, checkpoint = leaf_table(f"psk_{name}_checkpoint", self._checkpoint())
        certificate = stored_in(self._settings.realize)
        covered = certificate and certificate.get("context")
        fields = {
            "name": string(source.name),
            "vocab": source.vocab,
            "shortest": self._shortest,
            "longest": self._longest,
            "slides": int(source.window is not None),
            "piece": self._piece,
            "past_step": step.PAST_STEP,
            "longest_past": self._longest_past,
            "has_own_sampler": int(model.chooses),
            "takes_temperature": int(not model.chooses or model.temperature is not None),
            "takes_filters": int(model.draws_from_scores),
            "temperature": real(float(model.numbers.get(model.temperature or "", 1))),
            **{kind: f"{{{', '.join(names)}}}" for kind, names in steps.items()},
            "cache_bytes": f"PRESK_{name.upper()}_CACHE",
            "shared_bytes": f"PSK_{name.upper()}_SHARED",
            "worker_bytes": f"PSK_{name.upper()}_EACH",
            "workers": self._request.flags["threads"] or MAX_THREADS,
            "weights": self._packed.finish(),
            "checkpoint": checkpoint,
            "end_tokens": f"(const int32_t[]){{{', '.join(map(str, ends or [0]))}}}",
            "end_token_count": len(ends),
            "certificate": string(json.dumps(certificate, sort_keys=True))
            if certificate
            else "NULL",
            "certified": covered if type(covered) is int and 0 < covered < self._longest else 0,
            "is_exact": f"presk_{name}_is_exact",
            **more,
        }
        linkage = self._code.linkage and "PSK_LOCAL_DATA "
        head = f"{linkage}const presk_served presk_{name}_served ="
        return array + function(head, [f".{k} = {v}," for k, v in fields.items()]).rstrip() + ";\n"

    def _model_files(self) -> dict[str, Content]:
        name, (tokenizer, tables) = f"presk_{self._code.name}", self._tokenizer()
        description = self._description(self._steps(), tokenizer)
        formals = f"presk_arena *arena, const {name}_in *in, {name}_out *out"
        heads = [f"int {name}({formals})", f"int {name}_greedy({formals})"]
        entries = [
            function(
                self._code.linkage + head,
                [f"return psk_next_token(&{name}_served, {greedy}, arena, in, out);"],
            )
            for greedy, head in enumerate(heads)
        ]
        workers = self._request.flags["threads"] or default_threads()
        types = [
            '#include "presk_serve.h"\n',
            arena_macros(self._code.name, self._calls, workers),
            f"#define {name.upper()}_CACHE ((size_t){self._cache_bytes})\n",
            f"typedef presk_serve_in {name}_in;\ntypedef presk_serve_out {name}_out;\n",
        ]
        publics = [
            "/* Each chooses the token that follows the context. */\n" + ";\n".join(heads) + ";",
            f"extern const presk_served {name}_served;",
        ]
        title, body = f"{self._server.source.name}, exported by presk", [*self._parts, description]
        files = self._code.files(title, "\n".join(types), publics, "\n".join(body + entries))
        seed = f"#define SEED UINT64_C({self._request.flags['seed']})"
        program = f'#include "model.h"\n\n#define MODEL {name}_served\n{seed}\n\n'
        files["generate.c"] = program + runtime_file("generate.c")
        files |= {each: runtime_file(each) for each in _RUNTIME}
        return files | {"weights.bin": self._packed.write} | tables

    def _conformance(self) -> tuple[str, dict[str, Content]]:
        """The tokens that `presk serve` samples after some prompt, and its scores' bytes."""
        source, seed = self._server.source, self._request.flags["seed"]
        length = max(self._shortest, min(5, self._longest - 1))
        prompt = [(7919 * n + 1) % source.vocab for n in range(length)]
        count = _CHECKED_TOKENS
        count = count if source.window else min(count, self._longest - length + 1)
        run = f'$RUN ./generate --prompt "{" ".join(map(str, prompt))}" --temperature 1'
        tokens = self._server.generate(prompt, Sampling(1.0, seed), Stopping(count, False)).ids()
        files: dict[str, Content] = {"conformance/tokens.txt": " ".join(map(str, tokens)) + "\n"}
        check = f"{run} --tokens {count} > conformance/computed.txt\n"
        check += "same conformance/computed.txt conformance/tokens.txt\n"
        if (scores := source.scores(prompt)) is not None:
            files["conformance/scores.bin"] = scores.tobytes()
            check += f"{run} --tokens 1 --scores conformance/computed.bin > /dev/null\n"
            check += "same conformance/computed.bin conformance/scores.bin\n"
        return f"{check}passed\n", files

    def files(self) -> dict[str, Content]:
        own, source = self._model_files(), self._server.source
        check, conformance = self._conformance()
        facts = {
            "Model": source.name,
            "Realization": realization_name(self._settings.realize or "f32"),
            "Window" if source.window else "Context": f"{self._longest} tokens",
            "Tiles for": self._calls[0].artifact.cpu,
        }
        if certificate := stored_in(self._settings.realize):
            facts["Certificate"] = summary(certificate)
        name = self._code.name
        return project("generate", own, check, facts, name=name, upper=name.upper()) | conformance


def _time_of_logits(request: Request) -> str:
    """The dimension by which `--dim` can shorten a model's context."""
    from presk.driver.build import describe
    from presk.driver.options import Options
    from presk.serve.logits import interface

    target = request.target
    if not serves_logits(target) or target.encoder or target.vision:
        return ""
    options = Options(request.flags["entry"] or target.entry, consts=target.consts)
    return interface(describe(target.path, options).signature)[2]


def _in_c(dim: Dim, dims: dict[str, str]) -> str:
    scale = math.lcm(dim.offset.denominator, *(c.denominator for _, c in dim.terms))
    text = (dim * scale).format(dims.__getitem__)
    return text if not dim.terms else f"({text})" if scale == 1 else f"(({text}) / {scale})"
