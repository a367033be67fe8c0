"""`presk data`: makes and inspects data files."""

from __future__ import annotations

import json

import click

from presk.cli.output import note
from presk.io.arrays import suffix_of
from presk.io.pskd.header import read_header
from presk.io.pskd.types import leaves_of, parse_type
from presk.io.text import read_text
from presk.numerics.formats import NAMED
from presk.support.diagnostics import error
from presk.support.files import write_atomically

_NATURAL = click.IntRange(0, 2**64 - 1)

_source = click.argument("source", metavar="IN.txt")
_out = click.option("-o", "--out", required=True, metavar="OUT", help="The file to write.")
_vocabulary = click.option(
    "--vocab", required=True, metavar="V.json", help="The vocabulary that `chars` wrote."
)


@click.group("data")
def command() -> None:
    """Make and inspect .psk.d data files."""


@command.command()
@_source
@_out
def chars(source: str, out: str) -> None:
    """List the characters of a text, as a vocabulary."""
    text = read_text(source)
    vocabulary = sorted(set(text))
    write_atomically(
        out, json.dumps(vocabulary, ensure_ascii=False, separators=(",", ":")).encode()
    )
    _wrote(out, f"{len(vocabulary)} characters over {len(text)} of text")


@command.command()
@_source
@_vocabulary
@_out
def encode(source: str, vocab: str, out: str) -> None:
    """Turn a text into token ids, one for each character."""
    from presk.io import corpus

    vocabulary = corpus.read_vocabulary(vocab)
    ids = corpus.encode_text(source, vocabulary)
    words = [str(number) for number in range(len(vocabulary))]
    write_atomically(out, " ".join([words[number] for number in ids]).encode())
    _wrote(out, f"{len(ids)} tokens over a vocabulary of {len(vocabulary)}")


@command.command()
@_source
@_vocabulary
@_out
def decode(source: str, vocab: str, out: str) -> None:
    """Turn token ids back into text."""
    from presk.io import corpus

    vocabulary = corpus.read_vocabulary(vocab)
    ids = corpus.read_tokens(source, len(vocabulary)).tolist()
    write_atomically(out, "".join([vocabulary[number] for number in ids]).encode())
    _wrote(out, f"{len(ids)} characters over a vocabulary of {len(vocabulary)}")


@command.command()
@_source
@click.option(
    "--type", "text", required=True, metavar="TYPE", help="The type of a sample: '(ℝ[2], idx[10])'."
)
@click.option(
    "--encoding",
    type=click.Choice(list(NAMED)),
    default="f64",
    help="How reals are stored (default f64). A number that it cannot hold is an error.",
)
@_out
def pack(source: str, text: str, encoding: str, out: str) -> None:
    """Make a data file from a text with one sample on each line."""
    from presk.io import corpus
    from presk.io.pskd.samples import write_samples

    leaves, stored_as = leaves_of(parse_type(text)), NAMED[encoding]
    count, batch = corpus.read_rows(source, leaves, stored_as)
    write_samples(out, text, leaves, count, [batch] if count else [], [stored_as] * len(leaves))
    _wrote(out, f"{count} samples of type {text}")


@command.command("lm-windows")
@_source
@click.option("--vocab", required=True, type=_NATURAL, metavar="V", help="Every id is below V.")
@click.option("--seq", required=True, type=_NATURAL, metavar="T", help="Tokens in a window.")
@click.option("--stride", type=_NATURAL, metavar="S", help="Tokens between windows (default T).")
@_out
def lm_windows(source: str, vocab: int, seq: int, stride: int | None, out: str) -> None:
    """Cut token ids into windows, each paired with its next tokens."""
    from presk.io import corpus
    from presk.io.pskd.samples import write_samples

    stride = seq if stride is None else stride
    if not seq or not stride:
        raise error("E9004", f"{'--stride' if seq else '--seq'} must be at least 1")
    tokens = corpus.read_tokens(source, vocab)
    text = f"(idx[{vocab}][seq: {seq}], idx[{vocab}][seq: {seq}])"
    count = corpus.count_windows(len(tokens), seq, stride)
    write_samples(
        out, text, leaves_of(parse_type(text)), count, corpus.windows(tokens, seq, stride)
    )
    _wrote(out, f"{count} windows of type {text} from {len(tokens)} tokens")


@command.command()
@click.argument("file", metavar="F")
@click.option(
    "--samples", type=_NATURAL, default=3, metavar="N", help="How many samples to show (default 3)."
)
def info(file: str, samples: int) -> None:
    """Show a data file's header and its first samples."""
    header = read_header(file)
    from presk.io.pskd.views import describe

    for line in describe(header, samples):
        print(line)


@command.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
def diff(first: str, second: str) -> None:
    """Measure the Euclidean distance between the reals of two data files."""
    from presk.io.pskd.views import distance
    from presk.support.decimals import scientific

    gap = distance(read_header(first), read_header(second))
    apart, norm, relative = (scientific(x, 6) for x in (gap.difference, gap.first, gap.relative))
    print(f"‖a − b‖₂ {apart}   ‖a‖₂ {norm}   relative {relative}   over {gap.reals} reals")


@command.command()
@click.argument("file", metavar="F")
@_out
def export(file: str, out: str) -> None:
    """Write a data file as JSON."""
    from presk.io.pskd.views import export_json

    export_json(read_header(file), out)
    _wrote(out)


def _wrote(path: str, what: str = "") -> None:
    note(f"wrote {path}" + (what and f" ({what})"))
    if suffix := suffix_of(path):
        note(f"warning: {path} is no {suffix} file, whatever its name, and will not open as one")
