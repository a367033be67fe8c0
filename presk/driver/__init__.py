"""Options, the pass pipelines, and the lazy compilation that runs them."""
