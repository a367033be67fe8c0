"""Questions about Core programs, answered without changing them."""
