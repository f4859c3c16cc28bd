"""The two codings that store something other than plain bits. They work on NumPy and CuPy arrays, and on integers.

templates/cuda/storage/repack.cuh has the kernel's copy of base 3; the repack derives Gray words from these functions.
"""

from typing import TypeVar

from qgen.codegen.language.expressions import Array

Integers = TypeVar("Integers", int, Array)

TRITS_PER_BYTE = 5


def trit_in(byte: Integers, power_of_three: Integers) -> Integers:
    """Digit n of a base-3 byte, where `power_of_three` is 3 to the power of n.

    The byte over 256 is a fraction in base 3. Multiplying by that power moves digit n to just behind the point.
    """
    digit: Integers = 3 * (byte * power_of_three & 255) >> 8
    return digit


def base3_byte(number: Integers) -> Integers:
    """The byte for a number of five base-3 digits, digit 0 highest: 256 * number / 243, rounded up as in llama.cpp."""
    byte: Integers = (256 * number + 242) // 243
    return byte


def gray_decoded(word: Integers) -> Integers:
    """The 16 bits, of even parity, that the upper 15 bits of a word stand for."""
    upper = word & 0xFFFE
    return upper ^ upper >> 1


def gray_coded(bits: Integers) -> Integers:
    """The inverse of `gray_decoded`, with bit 0 clear: stored bit n is the XOR of the decoded bits n to 15."""
    for shift in (1, 2, 4, 8):
        bits = bits ^ bits >> shift
    return bits & 0xFFFE
