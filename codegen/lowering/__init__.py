"""Turns a spec into a tile layout, a decode strategy and a repack. All of it is data; `targets` spells it."""
