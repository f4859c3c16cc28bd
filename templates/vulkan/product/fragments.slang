// Finds out which elements of a matrix A each thread of a subgroup holds, which is the driver's choice.
// It loads a matrix from p.begin, and writes that thread's elements to p.sink as floats [element][thread].
#pragma once
#include "matrices.slang"

void fragments() {
    MatrixA a = MatrixA.Load<CoopMatMatrixLayout.RowMajor>((half *)p.begin, 0, MATRIX_K);
    for (int element = 0; element < a.GetLength(); element++)
        store4(p.sink + 4 * (element * THREADS + thread_index()), asuint(float(a[element])));
}
QGEN_SHADER(fragments)
