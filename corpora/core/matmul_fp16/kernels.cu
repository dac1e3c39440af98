#include <cuda_fp16.h>

constexpr int LANES = 32;
constexpr int VECTOR = 8;     // halves in 16 bytes
constexpr int FRAGMENT = 16;  // a warp computes 16 x 16 outputs, 16 steps of K at a time

__device__ unsigned shared_address(const void* pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}

// Copies the first `bytes` of 16, and fills the rest with zeros.
__device__ void cp_async(__half* target, const __half* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(target)), "l"(source), "r"(bytes) : "memory");
}

__device__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

__device__ void ldmatrix(unsigned (&r)[4], const __half* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

__device__ void ldmatrix_transposed(unsigned (&r)[4], const __half* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

__device__ void mma(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Starts to copy the tile at (top, left) of a matrix. What lies beyond its edges becomes zero.
template <int ROWS, int COLUMNS>
__device__ void fetch_tile(__half (*tile)[COLUMNS + VECTOR], const __half* matrix, int top, int left,
                           int height, int width) {
  constexpr int PER_ROW = COLUMNS / VECTOR;
#pragma unroll 1
  for (int i = threadIdx.x; i < ROWS * PER_ROW; i += blockDim.x) {
    const int row = i / PER_ROW;
    const int column = i % PER_ROW * VECTOR;
    const bool inside = top + row < height && left + column < width;
    const int offset = inside ? (top + row) * width + left + column : 0;
    cp_async(&tile[row][column], matrix + offset, inside ? 16 : 0);
  }
}

// While the tensor cores work on one pair of tiles, the next pair arrives in the other buffer.
template <int TILE_M, int TILE_N, int TILE_K>
__global__ void matmul_fp16(const __half* a, const __half* b, __half* c, int M, int N, int K) {
  // The padding keeps the eight rows of an ldmatrix in different banks.
  __shared__ __align__(16) __half a_tiles[2][TILE_M][TILE_K + VECTOR];
  __shared__ __align__(16) __half b_tiles[2][TILE_K][TILE_N + VECTOR];
  constexpr int WARPS_ACROSS = TILE_N / FRAGMENT;
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int warp_row = warp / WARPS_ACROSS * FRAGMENT;
  const int warp_column = warp % WARPS_ACROSS * FRAGMENT;
  const int top = blockIdx.y * TILE_M;
  const int left = blockIdx.x * TILE_N;
  const int steps = (K + TILE_K - 1) / TILE_K;
  // The 8 halves of a 16 x 16 fragment whose address this lane gives to ldmatrix.
  const int lane_row = lane % FRAGMENT;
  const int lane_column = lane / FRAGMENT * VECTOR;

  fetch_tile<TILE_M, TILE_K>(a_tiles[0], a, top, 0, M, K);
  fetch_tile<TILE_K, TILE_N>(b_tiles[0], b, 0, left, K, N);
  cp_async_commit();

  float acc[2][4] = {};
  for (int step = 0; step < steps; ++step) {
    const int buffer = step % 2;
    if (step + 1 < steps) {
      const int next = (step + 1) * TILE_K;
      fetch_tile<TILE_M, TILE_K>(a_tiles[1 - buffer], a, top, next, M, K);
      fetch_tile<TILE_K, TILE_N>(b_tiles[1 - buffer], b, next, left, K, N);
    }
    cp_async_commit();  // an empty group on the last step, so that the wait still covers this step's tiles
    cp_async_wait<1>();
    __syncthreads();

    for (int k = 0; k < TILE_K; k += FRAGMENT) {
      unsigned a_fragment[4], b_fragment[4];
      ldmatrix(a_fragment, &a_tiles[buffer][warp_row + lane_row][k + lane_column]);
      ldmatrix_transposed(b_fragment, &b_tiles[buffer][k + lane_row][warp_column + lane_column]);
      mma(acc[0], a_fragment, b_fragment[0], b_fragment[1]);
      mma(acc[1], a_fragment, b_fragment[2], b_fragment[3]);
    }
    __syncthreads();
  }

  // Of each 16 x 8 accumulator, a lane holds two adjacent columns in two rows that are 8 apart.
  for (int j = 0; j < 2; ++j) {
    for (int i = 0; i < 2; ++i) {
      const int row = top + warp_row + i * 8 + lane / 4;
      const int column = left + warp_column + j * 8 + lane % 4 * 2;
      if (row < M && column < N) {
        const __half2 pair = __floats2half2_rn(acc[j][2 * i], acc[j][2 * i + 1]);
        *reinterpret_cast<__half2*>(&c[row * N + column]) = pair;
      }
    }
  }
}
