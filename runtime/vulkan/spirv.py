"""Forbids a driver to fuse or reorder a shader's float arithmetic, which Slang has no setting for.

A token's bits could otherwise differ between two shaders that compute the same terms, and from the NumPy reference.
"""

from array import array

_HEADER_WORDS = 5
_OP_EXT_INST, _OP_DECORATE, _NO_CONTRACTION, _FMA = 12, 71, 42, 50
_ARITHMETIC = {129, 131, 133, 142, 148}  # OpFAdd, OpFSub, OpFMul, OpVectorTimesScalar and OpDot


def without_contraction(code: bytes) -> bytes:
    words, added = array("I", code), array("I")
    at, decorations_at = _HEADER_WORDS, 0
    while at < len(words):
        length, operation = divmod(words[at], 1 << 16)
        if operation in _ARITHMETIC or (operation == _OP_EXT_INST and words[at + 4] == _FMA):
            added.extend((3 << 16 | _OP_DECORATE, words[at + 2], _NO_CONTRACTION))
        decorations_at = decorations_at or at * (operation == _OP_DECORATE)
        at += length
    return (words[:decorations_at] + added + words[decorations_at:]).tobytes()
