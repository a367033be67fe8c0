"""Small Core functions that between them hold every op and every row of the scalar table."""

import re

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Block
from xdsl.parser import Parser

from presk.dialects.core import CORE
from presk.dialects.core.base import Subscripts
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.reductions import SumOp
from presk.dialects.core.structure import (
    Argument,
    FunctionOp,
    GradientOp,
    Interface,
    YieldOp,
    only_function,
    yielded,
)
from presk.dialects.core.types import tensor_of
from presk.numerics.scalars import SCALARS
from presk.passes.core.differentiate import DifferentiatePass
from presk.passes.core.support import CarrySupportPass

DIMS = {"N": 5}


def context():
    ctx = Context()
    ctx.load_dialect(Builtin)
    ctx.load_dialect(CORE)
    return ctx


def parse(text):
    """`x: real<3>, m: mask<3> | BODY`, where the body may leave out `core.` and yields `%y`."""
    formals, body = text.split("|")
    formals = re.sub(r"(\w+): (?=real|idx|mask|key)", r'input "\1" %\1: ', formals)
    body += "" if body.strip().splitlines()[-1].strip().startswith("yield") else "\nyield %y"
    body = re.sub(r"(?m)(^ *(%[^=\n]*= )?)(?=[a-z])", r"\1core.", body)
    source = f'core.function "f" [N]({formals}) {{\n{body}\n}}'
    source = source.replace('input "w"', 'parameter "w"')
    module = Parser(context(), re.sub(r": (real|idx|mask|key)<", r": !core.\1<", source))
    module = module.parse_module()
    module.verify()
    return module


def _derived(module, finish):
    """A function of the same arguments, and of a weight for each element of each real result."""
    function = only_function(module.clone())
    block, results = function.body.detach_block(0), []
    build, outputs = Builder(block), yielded(block)
    block.erase_op(block.last_op)
    arguments = list(function.interface.data.arguments)
    point = [value for value in block.args if tensor_of(value).kind == "real"]
    for value in outputs:
        if tensor_of(value).kind == "real":
            arguments.append(Argument(f"weight{len(arguments)}"))
            weighted = build.map("mul", value, block.insert_arg(value.type, len(block.args)))
            results.append(
                build.op(SumOp, [weighted], Subscripts((labels_of(tensor_of(value)),), ""))
            )
    total = results.pop()
    for other in results:
        total = build.map("add", total, other)
    build.insert(YieldOp(total))
    finish(block, point)
    interface = Interface(tuple(arguments), function.interface.data.dims)
    return ModuleOp([FunctionOp("f", interface, block)])


def weighted_sum(module):
    return _derived(module, lambda block, point: None)


def gradient(module):
    """Of `weighted_sum(module)`, in the real arguments of `module`; not yet expanded."""

    def wrap(block, point):
        body = Block(arg_types=[value.type for value in point])
        for op in list(block.ops):
            body.add_op(block.detach_op(op))
        for value, argument in zip(point, body.args):
            value.replace_all_uses_with(argument)
        block.add_op(op := GradientOp(point, body))
        block.add_op(YieldOp(*op.results))

    return _derived(module, wrap)


def expanded(module, remat="store"):
    module = module.clone()
    for step in (DifferentiatePass(remat), CarrySupportPass()):
        step.apply(context(), module)
        module.verify()
    return module


def draw_arguments(module, seed=0, dims=DIMS):
    """Arguments named `p…` are positive. A mask holds in its first column."""
    rng, arguments = np.random.default_rng(seed), {}
    for value, argument in only_function(module).arguments.items():
        tensor = tensor_of(value)
        shape = tuple(length.evaluate(dims) for length in tensor.lengths)
        if tensor.kind == "real":
            drawn = rng.normal(size=shape).astype(np.float32).astype(float)
            drawn = np.abs(drawn) if argument.name.startswith("p") else drawn
        elif tensor.kind == "idx":
            drawn = rng.integers(tensor.bound.evaluate(dims), size=shape)
        elif tensor.kind == "mask":
            drawn = rng.random(shape) < 0.6
            drawn[..., 0] = True
        else:
            drawn = rng.bytes(32)
        arguments[argument.name] = drawn
    return arguments


def _row(row):
    if row.name == "stop_grad":  # where it is not chosen, since differences would see a slope
        return """x: real<N, 3> |
            %s = map stop_grad %x "ab->ab" : real<N, 3>
            %m = map lt %s, %x "ab,ab->ab" : mask<N, 3>
            %y = map where %m, %s, %x "ab,ab,ab->ab" : real<N, 3>"""
    if row.operands[-1] == "mask":
        masks, labels = ("%m", "ab") if row.name == "not" else ("%m, %n", "ab,ab")
        return f"""x: real<N, 3>, z: real<3> |
            %s = map neg %x "ab->ab" : real<N, 3>
            %m = map lt %x, %z "ab,b->ab" : mask<N, 3>
            %n = map lt %s, %z "ab,b->ab" : mask<N, 3>
            %k = map {row.name} {masks} "{labels}->ab" : mask<N, 3>
            %y = map where %k, %x, %z "ab,ab,b->ab" : real<N, 3>"""
    if row.operands == ("real",):
        x = "p" if row.name in ("log", "sqrt") else "x"
        return f'{x}: real<N, 3> | %y = map {row.name} %{x} "ab->ab" : real<N, 3>'
    operands = "x: real<N, 3>, z: real<3>"
    if row.result == "real":
        return f'{operands} | %y = map {row.name} %x, %z "ab,b->ab" : real<N, 3>'
    return f"""{operands} |
        %m = map {"lt" if row.name == "where" else row.name} %x, %z "ab,b->ab" : mask<N, 3>
        %y = map where %m, %x, %z "ab,ab,b->ab" : real<N, 3>"""


_LAYER = """%h = contract %c, %l "ab,bc->ac" : real<N, 3>
    %t = map tanh %h "ab->ab" : real<N, 3>"""
_STACK = "x: real<N, 3>, w: real<2, 3, 3>"

CASES = {f"map-{name}": _row(row) for name, row in SCALARS.items()} | {
    "map-transposed": 'x: real<N, 3>, z: real<3, N> | %y = map mul %x, %z "ab,ba->ab" : real<N, 3>',
    "map-repeated": 'x: real<3> | %y = map exp %x "b->abc" : real<N, 3, 2>',
    "constants": """x: real<N>, t: idx<4><N> |
        %c = constant "->a" value<"1/3"> : real<N>
        %n = length "->" of<2*N + 1> : real<>
        %i = positions "->a" : idx<N><N>
        %j = shift %i "a->a" by<-2> : idx<N><N>
        %r = real %j "a->a" : real<N>
        %s = real %t "a->a" : real<N>
        %u = map mul %x, %c "a,a->a" : real<N>
        %v = map div %r, %n "a,->a" : real<N>
        %w = map add %v, %s "a,a->a" : real<N>
        %y = map mul %u, %w "a,a->a" : real<N>""",
    "unused": 'x: real<N>, z: real<2> | %y = map mul %x, %x "a,a->a" : real<N>',
    "identity": "x: real<N> | yield %x, %x",
    "broadcast": 'x: real<N, 3> | %y = broadcast %x "ab->bca" : real<3, 2, N>',
    "diagonal": 'x: real<N, 2, N> | %y = broadcast %x "aba->ba" : real<2, N>',
    "slice": 'x: real<2, N + 3> | %y = slice %x "ab->ac" start<1> : real<2, N>',
    "slice-whole": 'x: real<N> | %y = slice %x "a->b" start<0> : real<N>',
    "slice-empty": 'x: real<N> | %y = slice %x "a->b" start<1> : real<0>',
    "index": 'x: real<N, 3> | %y = slice %x "ab->b" start<N - 1> : real<3>',
    "index-scalar": 'x: real<3> | %y = slice %x "a->" start<1> : real<>',
    "concat": 'x: real<2, N>, z: real<2, 3> | %y = concat %x, %z "ai,aj->ak" : real<2, N + 3>',
    "split": 'x: real<3*N, 2> | %y = reshape %x "mc->acb" : real<3, 2, N>',
    "merge": 'x: real<3, N, 2> | %y = reshape %x "hsd->sm" : real<N, 6>',
    "window": """x: real<2*N + 3, 2> |
        %y = window %x "hc->okc" stride<2> dilation<2> : real<N, 3, 2>""",
    "window-1": 'x: real<2, N> | %y = window %x "ah->aok" stride<1> dilation<1> : real<2, N, 1>',
    "pad": """x: real<N, 3> |
        %p = pad %x "ah->ag" before<2> : real<N, 6>
        %y = pad %p "ha->ag" before<1> : real<6, N + 3>""",
    "pool": """x: real<5, 4, N> |
        %p = window %x "hwc->okwc" stride<2> dilation<1> : real<2, 3, 4, N>
        %y = maximum %p "okwc->oc" : real<2, N>""",
    "embed": 'w: real<4, 3>, t: idx<4><2, N> | %y = gather %w, %t "vd,bt->btd" : real<2, N, 3>',
    "pick": 'x: real<N, 4>, t: idx<4><N> | %y = gather %x, %t "bv,b->b" : real<N>',
    "scatter": 'x: real<N, 3>, t: idx<4><N> | %y = scatter %x, %t "td,t->vd" : real<4, 3>',
    "sum": 'x: real<N, 2, 3> | %y = sum %x "abc->b" : real<2>',
    "sum-masked": 'x: real<N, 3>, m: mask<3> | %y = sum %x, %m "ab,b->a" : real<N>',
    "mean": 'x: real<N, 2, 3> | %y = mean %x "abc->b" : real<2>',
    "maximum": 'x: real<N, 3>, m: mask<N, 3> | %y = maximum %x, %m "ab,ab->a" : real<N>',
    "argmax": """x: real<N, 4> |
        %i = argmax %x "ab->a" : idx<4><N>
        %y = gather %x, %i "ab,a->a" : real<N>""",
    "any": """x: real<N>, m: mask<3, N> |
        %k = any %m "ba->a" : mask<N>
        %r = any %m "ba->b" : mask<3>
        %c = check %r "b->" message<"an empty row"> : mask<>
        %y = sum %x, %k "a,a->" : real<>""",
    "dot": 'x: real<N, 3>, w: real<3, 2> | %y = contract %x, %w "ak,kn->an" : real<N, 2>',
    "dot-vectors": 'x: real<N> | %y = contract %x, %x "k,k->" : real<>',
    "outer": 'x: real<N>, z: real<3> | %y = contract %x, %z "a,b->ba" : real<3, N>',
    "ein": """x: real<2, 3, N, 2>, z: real<N, 4, 3, 2> |
        %y = contract %x, %z "bjki,knjb->nib" : real<4, 2, 2>""",
    "ein-diagonal": 'x: real<N, N>, z: real<N, 2> | %y = contract %x, %z "kk,kn->n" : real<2>',
    "softmax": 'x: real<N, 3> | %y = softmax %x "ab->cb" : real<N, 3>',
    "attention": """q: real<2, N, 3>, k: real<2, N, 3>, v: real<2, N, 4>, m: mask<N, N> |
        %s = contract %q, %k "htd,hsd->hts" : real<2, N, N>
        %p = softmax %s, %m "hts,ts->htu" : real<2, N, N>
        %y = contract %p, %v "hts,hsd->htd" : real<2, N, 4>""",
    "cross-entropy": """x: real<2, N, 4>, t: idx<4><2, N> |
        %y = cross_entropy %x, %t "abv,ab->ab" : real<2, N>""",
    "dropout": """x: real<N, 3>, k: key<> |
        %r = constant "->" value<"0.25"> : real<>
        %m = dropout_mask %k, %r ",->ab" : real<N, 3>
        %y = map mul %x, %m "ab,ab->ab" : real<N, 3>""",
    "sample": """x: real<N, 4>, k: key<> |
        %i = sample %k, %x ",bv->b" : idx<4><N>
        %y = gather %x, %i "bv,b->b" : real<N>""",
    "greatest": """x: real<N, 19>, m: mask<N, 19> |
        %y = greatest %x, %m "ab,ab->a" : real<N>""",
    "ring": """x: real<3>, i: idx<40><N> |
        %j = block_range %i "a->ab" block<4> : idx<59><N, 19>
        %k = wrap %j "ab->ab" : idx<3><N, 19>
        %y = gather %x, %k "v,ab->ab" : real<N, 19>""",
    "running_sum": """x: real<N, 19> |
        %s = running_sum %x "ab->cb" step<1> : real<N, 19>
        %y = running_sum %s "ab->ac" step<-1> : real<N, 19>""",
    "top_k": """x: real<7, N> |
        %i = top_k %x "eb->kb" : idx<7><3, N>
        %y = gather %x, %i "eb,kb->kb" : real<3, N>""",
    "fold-of-a-run-time-length": """x: real<N, 3>, z: real<3> |
        %last, %y = fold [N] carry(%c = %z) layer(%l = %x) {
          %h = map mul %c, %l "a,a->a" : real<3>
          %t = map cos %h "a->a" : real<3>
          yield %t, %h
        }""",
    "fold": f"""{_STACK} |
        %y = fold 2 carry(%c = %x) layer(%l = %w) {{
          {_LAYER}
          yield %t
        }}""",
    "fold-of-none": f"""x: real<N, 3>, w: real<0, 3, 3> |
        %y = fold 0 carry(%c = %x) layer(%l = %w) {{
          {_LAYER}
          yield %t
        }}""",
    "fold-reverse-scan": f"""{_STACK}, g: real<3> |
        %y, %all = fold 2 reverse carry(%c = %x) layer(%l = %w) {{
          {_LAYER}
          %e = map exp %g "a->a" : real<3>
          %u = map mul %t, %e "ab,b->ab" : real<N, 3>
          %v = map mul %u, %x "ab,ab->ab" : real<N, 3>
          yield %v, %h
        }}
        yield %y, %all""",
    "fold-swap": f"""{_STACK} |
        %zero = constant "->ab" value<"0"> : real<N, 3>
        %y, %z, %same = fold 2 carry(%c = %zero, %d = %x, %e = %x) layer(%l = %w) {{
          {_LAYER}
          %u = map add %t, %e "ab,ab->ab" : real<N, 3>
          yield %d, %u, %e
        }}""",
    "fold-dropout": """x: real<N, 3>, w: real<3, 3, 3>, k: key<> |
        %y, %last = fold 3 carry(%c = %x, %key = %k) layer(%l = %w) {
          %now = split_key %key "->" part<0> : key<>
          %next = split_key %key "->" part<1> : key<>
          %r = constant "->" value<"0.25"> : real<>
          %m = dropout_mask %now, %r ",->ab" : real<N, 3>
          %h = contract %c, %l "ab,bc->ac" : real<N, 3>
          %t = map gelu %h "ab->ab" : real<N, 3>
          %d = map mul %t, %m "ab,ab->ab" : real<N, 3>
          yield %d, %next
        }""",
    "fold-attention": """x: real<N, 3>, w: real<2, 3, 3> |
        %y = fold 2 carry(%c = %x) layer(%l = %w) {
          %i = positions "->a" : idx<N><N>
          %m = map le %i, %i "b,a->ab" : mask<N, N>
          %q = contract %c, %l "ab,bc->ac" : real<N, 3>
          %s = contract %q, %c "td,sd->ts" : real<N, N>
          %p = softmax %s, %m "ts,ts->tu" : real<N, N>
          %o = contract %p, %c "ts,sd->td" : real<N, 3>
          yield %o
        }""",
    "fold-of-folds": f"""x: real<N, 3>, w: real<3, 2, 3, 3>, g: real<3> |
        %y = fold 3 carry(%outer = %x) layer(%pair = %w) {{
          %inner = fold 2 carry(%c = %outer) layer(%l = %pair) {{
            {_LAYER}
            %u = map mul %t, %g "ab,b->ab" : real<N, 3>
            %v = map add %u, %outer "ab,ab->ab" : real<N, 3>
            yield %v
          }}
          %s = map sin %inner "ab->ab" : real<N, 3>
          yield %s
        }}""",
    "gradient-in-fold": f"""{_STACK} |
        %y = fold 2 carry(%point = %x) layer(%l = %w) {{
          %g = gradient wrt(%c = %point) {{
            {_LAYER}
            %e = contract %t, %point "ab,ab->" : real<>
            yield %e
          }}
          yield %g
        }}""",
}
