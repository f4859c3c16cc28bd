"""Tuning, for any back end: the search for better variants, and the tables that keep them."""
