from presk.plugin import Universe

from .chips import Lean
from .distance import DistanceOp
from .functions import HARD_SIGMOID
from .passes import SwapPass

UNIVERSE = Universe(
    all_passes={"example-swap": lambda: SwapPass},
    functions=[HARD_SIGMOID],
    ops=[DistanceOp],
    chips={"lean": Lean},
)
