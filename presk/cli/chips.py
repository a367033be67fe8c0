"""`presk chips`: lists the chips, or shows one."""

from __future__ import annotations

import click

from presk.cli import options


@click.command("chips")
@click.argument("name", required=False)
@options.load
def command(name: str | None) -> None:
    """List the chips that --chip takes, or show one's answers, rules, contract and families."""
    from presk.chips import chip_names, find_chip
    from presk.support.plugins import load_installed

    load_installed()
    if name is None:
        _table("", {chip: find_chip(chip).name() for chip in chip_names()})
    else:
        _show(name)


def _show(name: str) -> None:
    from presk.chips import find_chip
    from presk.chips.families import load_families
    from presk.dialects.realize import CLASSES
    from presk.passes.realize.rules import QUANTIZING, rules_of

    shim = find_chip(name)
    rules = [*(rule.name for rule in rules_of(shim)), QUANTIZING]
    families = load_families(shim.FAMILIES) if shim.FAMILIES else ()
    contract = shim.numerics()
    print(shim.name(), "classes:", sep="\n")
    _table("  ", {kind: str(shim.supports(kind)) for kind in CLASSES})
    print("rules:", " ".join(rules))
    print("contract:" if contract else "contract: none")
    _table("  ", contract.fields() if contract else {})
    print("families:" if families else "families: none")
    _table("  ", {family.id: " ".join(family.ops) for family in families})


def _table(indent: str, rows: dict[str, str]) -> None:
    for name, text in rows.items():
        print(f"{indent}{name:{max(map(len, rows))}}  {text}")
