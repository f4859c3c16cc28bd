// A kernel can be compiled with facts about its argument. The members that they concern are then constants, or have the
// types below. It reads them as it reads any others, and the compiler drops the branches and the arithmetic.
#pragma once
#include "threads.cuh"

namespace qgen {

template <class T> struct NonZero {
    T value;

    QGEN_DEVICE explicit operator bool() const { return true; }
    QGEN_DEVICE operator T() const { return value; }
};

template <int VALUE> struct KnownDivisor {
    Divisor unread;

    QGEN_DEVICE operator int() const { return VALUE; }
    QGEN_DEVICE int quotient(int n) const { return uint32_t(n) / VALUE; }
    QGEN_DEVICE int remainder(int n) const { return uint32_t(n) % VALUE; }
};

}  // namespace qgen
