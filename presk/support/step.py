"""The names that a cached step adds to a function. No source name starts with `$`."""

# Dimensions
ROWS = "$rows"
"""New positions in this step."""
PICKED = "$picked"
"""Rows whose results are wanted."""
SEQUENCES = "$sequences"
"""Slots of the state."""
CAPACITY = "$capacity"
"""Positions that a slot can hold."""
PAST = "$past"
"""Any length above every row's position and within the capacity; it changes no result."""

# Inputs
SLOTS = "$slots"
POSITIONS = "$positions"
PICKS = "$picks"

PAST_STEP = 64
"""The past and the capacity are rounded up to this, so that few shapes need a plan."""

PIECE = 576
"""The most rows that one run takes. It bounds rings, the arena, and how long Ctrl-C waits."""

MOST_BATCH = 256
"""The most slots that a server keeps."""
