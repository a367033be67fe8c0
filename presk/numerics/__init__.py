"""Number formats, layouts, the scalar table and its machine recipes."""
