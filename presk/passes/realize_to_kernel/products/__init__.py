"""The forms of a product in register tiles. `realize-layout` has chosen one in the schedule.

| Form | Schedule | For |
|---|---|---|
| `copied` | `across` | Axes that are short, odd or permuted |
| `integer` | | Grouped weights |
| `blocked` | `depth` | Two factors that are not packed |
| `routed` | | Rows that look up their own matrix |
| `tiled` | | Packed weights or state, and all the rest |

The last three turn to `few_rows` for a matrix that is not worth copying. A contraction without
`lanes` has no register tile, and goes to `row_dots` or to `chains.contract_at`.
"""

from __future__ import annotations

from presk.analysis.blocking import Geometry
from presk.analysis.nests import Nest, Product
from presk.dialects.core.index_form import variables
from presk.numerics.pipeline import CHAIN
from presk.passes.realize_to_kernel.products.blocked import BlockedProduct
from presk.passes.realize_to_kernel.products.copied import CopiedProduct
from presk.passes.realize_to_kernel.products.integer import IntegerProduct
from presk.passes.realize_to_kernel.products.routed import RoutedProduct
from presk.passes.realize_to_kernel.products.task import Task
from presk.passes.realize_to_kernel.products.tiled import TiledProduct
from presk.support.diagnostics import UsageError


def scheduled_product(nest: Nest) -> Product | None:
    """None if the nest's schedule has no register tile."""
    schedule = nest.op.schedule.data
    if not schedule.lanes and not schedule.across:
        return None
    if nest.kind != "contract" or not (product := Product.along(nest.pieces[0], schedule.lanes)):
        raise UsageError(f'{nest.op.root.name} cannot have panels along "{schedule.lanes}"')
    return product


def lower_product(nest: Nest, task: Task) -> None:
    product, schedule, name = task.product, task.schedule, nest.op.root.name
    if schedule.across:
        if not _fits_copies(nest, task):
            raise UsageError(f'{name} cannot have the columns "{schedule.across}"')
        CopiedProduct(task, Geometry.of(nest, product)).lower()
    elif nest.grouped_weights:
        IntegerProduct(task).lower()
    elif schedule.depth:
        if not product.takes_chains(nest.op.pipeline.data) or schedule.depth != CHAIN:
            raise UsageError(f"{name} cannot run {schedule.depth} terms at a time")
        BlockedProduct(task).lower()
    elif product.is_routed:
        RoutedProduct(task).lower()
    else:
        TiledProduct(task).lower()


def _fits_copies(nest: Nest, task: Task) -> bool:
    product, schedule = task.product, task.schedule
    return (
        product.can_be_copied(nest)
        and set(schedule.down) == set(product.rows)
        and variables(product.left).isdisjoint(schedule.across)
        and all((schedule.rows, schedule.sweep, schedule.depth))
        and all(length.constant for length in task.most.values())
        and not schedule.depth % CHAIN
    )
