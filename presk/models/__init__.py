"""Model families: for each, a Presk source and its map from a hub config and checkpoint."""

from presk.models.target import Target, resolve

__all__ = ["Target", "resolve"]
