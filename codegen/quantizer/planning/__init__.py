"""What the search works out from a spec before it sees any weights: how to read it, and how to set its fields."""
