"""Learns the tables of a spec from weights, and writes them into its text."""
