// Cooperative matrices of the device's own shape: a subgroup adds A [M x K] times B [K x N], in f16, to float32 sums.
#pragma once
#include "arguments.slang"

using namespace linalg;
typedef CoopMat<half, MemoryScope.Subgroup, MATRIX_M, MATRIX_K, CoopMatMatrixUse.MatrixA> MatrixA;
typedef CoopMat<half, MemoryScope.Subgroup, MATRIX_K, MATRIX_N, CoopMatMatrixUse.MatrixB> MatrixB;
typedef CoopMat<float, MemoryScope.Subgroup, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator> MatrixSums;
