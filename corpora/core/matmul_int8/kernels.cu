#include <cuda_bf16.h>

constexpr int LANES = 32;
constexpr int VECTOR = 16;  // bytes in one load
constexpr int MMA_M = 16;
constexpr int MMA_N = 8;
constexpr int MMA_K = 32;

__device__ void mma(int (&acc)[4], const int (&a)[4], const int (&b)[2]) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ int four_bytes(const signed char* first) { return *reinterpret_cast<const int*>(first); }

// Copies the tile at (top, left) of a matrix. What lies beyond its edges becomes zero.
template <int ROWS, int COLUMNS>
__device__ void load_tile(signed char (*tile)[COLUMNS + VECTOR], const signed char* matrix, int top, int left,
                          int height, int width) {
  constexpr int PER_ROW = COLUMNS / VECTOR;
#pragma unroll 1
  for (int i = threadIdx.x; i < ROWS * PER_ROW; i += blockDim.x) {
    const int row = i / PER_ROW;
    const int column = i % PER_ROW * VECTOR;
    int4 bytes = make_int4(0, 0, 0, 0);
    if (top + row < height && left + column < width) {
      bytes = *reinterpret_cast<const int4*>(&matrix[(top + row) * width + left + column]);
    }
    *reinterpret_cast<int4*>(&tile[row][column]) = bytes;
  }
}

// Each warp computes 16 x 8 outputs of the block's tile.
template <int TILE_M, int TILE_N, int TILE_K>
__global__ void matmul_int8(const signed char* a, const signed char* b, const float* row_scale,
                            const float* column_scale, const __nv_bfloat16* bias, __nv_bfloat16* c, int M,
                            int N, int K) {
  // The padding keeps the eight rows of a fragment in different banks.
  __shared__ __align__(16) signed char a_tile[TILE_M][TILE_K + VECTOR];
  __shared__ __align__(16) signed char b_tile[TILE_N][TILE_K + VECTOR];
  constexpr int WARPS_ACROSS = TILE_N / MMA_N;
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int quad = lane / 4;
  const int member = lane % 4;
  const int warp_row = warp / WARPS_ACROSS * MMA_M;
  const int warp_column = warp % WARPS_ACROSS * MMA_N;
  const int top = blockIdx.y * TILE_M;
  const int left = blockIdx.x * TILE_N;

  int acc[4] = {};
  for (int start = 0; start < K; start += TILE_K) {
    load_tile<TILE_M, TILE_K>(a_tile, a, top, start, M, K);
    load_tile<TILE_N, TILE_K>(b_tile, b, left, start, N, K);
    __syncthreads();

    for (int k = 0; k < TILE_K; k += MMA_K) {
      const int near = k + member * 4;
      const int far = near + MMA_K / 2;
      const signed char* upper = a_tile[warp_row + quad];
      const signed char* lower = a_tile[warp_row + quad + 8];
      const signed char* weights = b_tile[warp_column + quad];
      const int a_fragment[4] = {four_bytes(upper + near), four_bytes(lower + near), four_bytes(upper + far),
                                 four_bytes(lower + far)};
      const int b_fragment[2] = {four_bytes(weights + near), four_bytes(weights + far)};
      mma(acc, a_fragment, b_fragment);
    }
    __syncthreads();
  }

  // A lane holds two adjacent columns in two rows that are 8 apart.
  for (int i = 0; i < 4; ++i) {
    const int row = top + warp_row + quad + i / 2 * 8;
    const int column = left + warp_column + member * 2 + i % 2;
    if (row < M && column < N) {
      const float scaled = (float)acc[i] * row_scale[row] * column_scale[column];
      c[row * N + column] = __float2bfloat16(scaled + __bfloat162float(bias[column]));
    }
  }
}
