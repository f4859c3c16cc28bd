"""The format language: grammar, checks and the typed `Spec`."""
