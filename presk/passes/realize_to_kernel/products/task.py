"""What each form of product is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from presk.analysis.nests import Product
from presk.dialects.realize import Schedule
from presk.passes.realize_to_kernel.loops import Ranges
from presk.passes.realize_to_kernel.places import Place
from presk.passes.realize_to_kernel.points import Point
from presk.support.dims import Dim


class Task(NamedTuple):
    """One tile of a product."""

    point: Point
    product: Product
    schedule: Schedule
    ranges: Ranges
    most: Mapping[str, Dim]
    """The greatest count of each of the `ranges`."""
    target: Place
