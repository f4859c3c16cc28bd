"""What a spec may ask for. Specs arrive inside strangers' files, so each cost has a bound, far above real use."""

SPEC_CHARACTERS = 1 << 17
TABLE_CHARACTERS = 1 << 24  # of all table files together
NAME_CHARACTERS = 64
FIELDS, TABLES = 32, 16
BLOCK_WEIGHTS = 1024
BLOCK_BYTES = 1 << 14
GPU_BITS = 16  # for each weight, as the tiles hold it
ENUMERATED_BITS = 20  # of the fields of `level`, or of one integer part of `scale` or `offset`
VALUES = 1 << 21  # of the codebook, and of all tables together
DEPTH = 32  # of an expression
OPERATIONS = 256  # of an expression, with the formulas of computed tables written into it
