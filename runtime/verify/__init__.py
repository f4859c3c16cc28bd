"""Checks and times the products of any back end."""
