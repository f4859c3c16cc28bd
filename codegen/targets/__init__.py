"""Spells what `lowering` gives as the source text of one language."""
