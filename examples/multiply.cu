// Multiplies one token by quantized weights, with the generated kernels and no Python. From the checkout:
//
//   nvcc -std=c++17 --fmad=false -arch=native -I generated/include -I generated/FORMAT examples/multiply.cu -o multiply
//
// Any format and any GPU from sm_75 on will do. With a GGUF tensor's bytes in a file,
// `./multiply FILE ROWS COLUMNS` prints W @ x for x[i] = sin(i), a row to a line.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <type_traits>
#include <vector>

#include "mmvq.cuh"
#include "repack.cuh"
#include "row_gains.cuh"
#include "storage.cuh"

using Decoder = qgen::format::Decoder;
using Storage = qgen::format::Storage;
// One token, and one strip for each warp at a time.
using Columns =
    std::conditional_t<Decoder::FLOATS, qgen::OwnHalfColumns<Decoder, 1, 1>, qgen::GroupColumns<Decoder, 1, 1>>;
using Ring = qgen::LaneRing<Decoder, 1, 1>;
constexpr int SLICES = 4;  // warps, each with its own part of the columns

__global__ void to_tiles(const __grid_constant__ qgen::Repack r) { qgen::repack<true>(r); }
__global__ void find_gains(const __grid_constant__ qgen::Product p) { qgen::row_gains<Decoder>(p); }
__global__ void multiply(const __grid_constant__ qgen::Product p) { qgen::mmvq<Decoder, Columns, Ring>(p); }

static void require(bool condition, const char *cause) {
    if (!condition) std::fprintf(stderr, "multiply: %s\n", cause), std::exit(1);
}
static void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

template <class T> static T *on_gpu(size_t count, const T *values = nullptr) {
    T *memory;
    check(cudaMalloc(&memory, count * sizeof(T)));
    if (values) check(cudaMemcpy(memory, values, count * sizeof(T), cudaMemcpyHostToDevice));
    return memory;
}

static qgen::Divisor divisor(int value) { return {value, (1u << 31) / value + 1}; }

__global__ void read_headers(const qgen::Repack r, float2 *row_scales) {
    const unsigned char *row = r.packed + size_t(blockIdx.x) * (r.header_bytes + r.body_bytes);
    row_scales[blockIdx.x].x = Storage::row_factor(row);
}

// Done once, when a model is loaded.
static qgen::Matrix load(const std::vector<unsigned char> &packed, int rows, int columns) {
    const int strips = (rows + 15) / 16, blocks = (columns + 255) / 256;
    qgen::Repack r = {};
    r.strip_bytes = int64_t(blocks) * Decoder::TILE_BYTES;
    r.packed = on_gpu(packed.size(), packed.data());
    r.tiles = on_gpu<unsigned char>(strips * r.strip_bytes);
    r.outputs = on_gpu(std::size(Storage::OUTPUTS), Storage::OUTPUTS);
    r.terms = on_gpu(std::size(Storage::TERMS), Storage::TERMS);
    r.output_count = std::size(Storage::OUTPUTS), r.rows = rows;
    r.periods = (columns + Storage::PERIOD - 1) / Storage::PERIOD;
    r.header_bytes = Storage::HEADER_BYTES, r.body_bytes = columns / Storage::BLOCK * Storage::BLOCK_BYTES;
    r.period_bytes = Storage::PERIOD / Storage::BLOCK * Storage::BLOCK_BYTES;
    r.period_tile_bytes = Storage::PERIOD / 256 * Decoder::TILE_BYTES;
    require(packed.size() == size_t(rows) * (r.header_bytes + r.body_bytes), "the file's size does not fit the shape");

    float2 *row_scales = on_gpu<float2>(16 * strips);
    to_tiles<<<strips * r.periods, 256>>>(r);
    read_headers<<<rows, 1>>>(r, row_scales);
    qgen::Product p = {};
    p.weights = {r.tiles, row_scales}, p.rows = 16 * strips, p.columns = columns;
    find_gains<<<strips, 32>>>(p);
    check(cudaDeviceSynchronize());
    return p.weights;
}

int main(int count, char **arguments) {
    require(count == 4, "usage: multiply FILE ROWS COLUMNS");
    std::ifstream file(arguments[1], std::ios::binary);
    const int rows = std::atoi(arguments[2]), columns = std::atoi(arguments[3]);
    require(file.good(), "cannot read the file");
    require(rows > 0 && columns > 0 && columns % Storage::BLOCK == 0, "the shape does not fit the format");

    std::vector<float> x(columns), y(rows);
    for (int i = 0; i < columns; i++) x[i] = float(std::sin(i));
    const int strips = (rows + 15) / 16, blocks = (columns + 255) / 256, slices = std::min(SLICES, blocks);
    qgen::Product p = {};
    p.weights = load({std::istreambuf_iterator<char>(file), {}}, rows, columns);
    p.x = reinterpret_cast<unsigned char *>(on_gpu(x.size(), x.data()));
    p.y = reinterpret_cast<unsigned char *>(on_gpu<float>(rows));
    p.rows = rows, p.columns = columns, p.type = qgen::FLOAT32, p.tokens = p.tile_tokens = p.token_tiles = 1;
    p.sharing = p.teams = divisor(1), p.splits = divisor(slices), p.shares = divisor(strips);

    // mmvq.cuh lays out the shared memory.
    const int shared = Decoder::SHARED_TABLE_BYTES + slices * Ring::BYTES + blocks * Columns::SHARED_BYTES_A_BLOCK +
                       slices * 16 * sizeof(float);
    check(cudaFuncSetAttribute(multiply, cudaFuncAttributeMaxDynamicSharedMemorySize, shared));
    multiply<<<strips, 32 * slices, shared>>>(p);
    check(cudaGetLastError());
    check(cudaMemcpy(y.data(), p.y, rows * sizeof(float), cudaMemcpyDeviceToHost));
    for (const float value : y) std::printf("%.9g\n", value);
}
