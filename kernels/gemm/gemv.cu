// Batched GEMV: products of a matrix and a few rows, whose time is that of reading the matrix. A team of threads shares
// K, and computes kRows x kColumns results. The matrix is the weights, or src where the result has only a few columns.
//
// It takes so little of an SM that PDL starts a chain of these kernels several deep. Each prefetches its matrix into L2
// while it waits, so DRAM stays busy across a whole layer.
//
// Generated: Rows and Matrix; Bias, or Absent; Epilogue; Real; kThreads; kBlocksPerSm; and
//     kSwapped          the rows are dst's columns
//     kTeam             threads
//     kAcross           teams that lie interleaved, and take neighbouring columns
//     kRows, kColumns   of a team's accumulators
//     kKMajor           the matrix has vectors of kDepth along K. Otherwise a team's columns are one vector
//     kUnroll           places along K that a thread loads at a time
//     kReadsOnce        no other team reads the same part of the matrix
#include "common/divisor.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

using At = Rows::At;
constexpr int kBatchRank = sizeof(At) / sizeof(i64) - 2, kSums = kRows * kColumns;
constexpr int kVectorSize = kKMajor ? kDepth : kColumns, kVectors = kKMajor ? kColumns : 1;
constexpr Cache kMatrixCache = kReadsOnce ? Cache::kStream : Cache::kKeep;
static_assert(kKMajor || kDepth == 1);

// A strip is what kAcross teams compute. They are numbered along the columns, then the rows, then the batch.
struct Sizes {
    int rows, columns, k;
    u32 strips;
    Divisor column_strips, row_strips;
    Array<Divisor, kBatchRank> batch;
};

PRIMS_INLINE At in_matrix(At batch, int row, int column) {
    batch[kBatchRank + kSwapped] = row, batch[kBatchRank + !kSwapped] = column;
    return batch;
}

template <class Tensor>
PRIMS_INLINE void prefetch(const Tensor& tensor, const At& at) {
    if constexpr (kIsGiven<Tensor>) prefetch_to_l2(tensor.data + tensor.offset(at));
}

extern "C" __global__ void __launch_bounds__(kThreads, PRIMS_CUDA ? kBlocksPerSm : 1)
    prims_gemv(Rows rows, Matrix matrix, Bias bias, Epilogue epilogue, Sizes sizes) {
    constexpr int kStride = kTeam * kDepth, kStripThreads = kTeam * kAcross;
    const int member = threadIdx.x / kAcross % kTeam;
    const u32 strip = blockIdx.x * (kThreads / kStripThreads) + threadIdx.x / kStripThreads;
    u32 rest = minimum(strip, sizes.strips - 1);
    const int first_column = (sizes.column_strips.take(rest) * kAcross + threadIdx.x % kAcross) * kColumns;
    const int first_row = sizes.row_strips.take(rest) * kRows;
    At batch = {};
#pragma unroll
    for (int axis = kBatchRank - 1; axis >= 0; --axis) batch[axis] = sizes.batch[axis].take(rest);

    // Rows and columns past the end repeat the last ones, and are never stored.
    const auto in_rows = [&](int m, int k) { return in_matrix(batch, minimum(first_row + m, sizes.rows - 1), k); };
    const auto in_columns = [&](int k, int n) {
        return in_matrix(batch, k, minimum(first_column + n, sizes.columns - (kKMajor ? 1 : kColumns)));
    };
    const auto in_result = [&](int sum) {
        return in_matrix(batch, first_row + sum / kColumns, first_column + sum % kColumns);
    };
    const auto exists = [&](int sum) {
        return strip < sizes.strips && sum < kSums && first_row + sum / kColumns < sizes.rows &&
               first_column + sum % kColumns < sizes.columns;
    };

    let_next_kernel_start();
#pragma unroll
    for (int i = 0; i < kUnroll * kVectors; ++i)
        if (const int k = member * kDepth + i / kVectors * kStride; k < sizes.k)
            prefetch(matrix, in_columns(k, i % kVectors));
    if (exists(member)) prefetch(bias, in_result(member));
    wait_for_previous_kernel();
    if (exists(member)) epilogue.prefetch(in_result(member));

    Array<Real, kSums> acc = {};
#pragma unroll 1
    for (int first = member * kDepth; first < sizes.k; first += kUnroll * kStride) {
        Array<Array<Vector<Rows::Element, kDepth>, kRows>, kUnroll> x = {};
        Array<Array<Vector<Matrix::Element, kVectorSize>, kVectors>, kUnroll> w = {};
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) {
            const int k = first + i * kStride;
#pragma unroll
            for (int n = 0; n < kVectors; ++n)
                if (k < sizes.k) w[i][n] = vector::load<kVectorSize, kMatrixCache>(matrix, in_columns(k, n));
#pragma unroll
            for (int m = 0; m < kRows; ++m)
                if (k < sizes.k) x[i][m] = vector::load<kDepth>(rows, in_rows(m, k));
        }
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) {
#pragma unroll
            for (int sum = 0; sum < kSums; ++sum) {
                const int n = sum % kColumns;
                const auto a = vector::unpack<Real>(x[i][sum / kColumns]);
                const auto b = vector::unpack<Real>(w[i][kKMajor ? n : 0]);
#pragma unroll
                for (int j = 0; j < kDepth; ++j) acc[sum] += a[j] * b[kKMajor ? j : n];
            }
        }
    }
    acc = reduce::team<kThreads, kAcross, kTeam>(acc, reduce::Add());

    // Every member has all the sums, and finishes its share.
#pragma unroll
    for (int first = 0; first < kSums; first += kTeam) {
        Real own = acc[first];
#pragma unroll
        for (int i = 1; i < minimum(kTeam, kSums); ++i) own = i == member ? acc[first + i] : own;
        if (exists(first + member)) finish(epilogue, in_result(first + member), own);
    }
}
