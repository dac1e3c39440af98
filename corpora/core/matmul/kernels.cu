struct Strides { long long row, column; };

// A block computes TILE x TILE outputs, and each thread keeps PATCH x PATCH of them in registers.
template <int TILE, int DEPTH, int PATCH>
__global__ void matmul(const float* a, Strides a_stride, const float* b, Strides b_stride, const float* c,
                       Strides c_stride, const float* alpha, const float* beta, float* out, int M, int N,
                       int K) {
  constexpr int SIDE = TILE / PATCH;
  constexpr int THREADS = SIDE * SIDE;
  __shared__ float a_tile[DEPTH][TILE];  // transposed, so that a thread's rows are adjacent
  __shared__ float b_tile[DEPTH][TILE];
  const int first_row = blockIdx.y * TILE;
  const int first_column = blockIdx.x * TILE;
  const int patch_row = threadIdx.x / SIDE * PATCH;
  const int patch_column = threadIdx.x % SIDE * PATCH;

  float acc[PATCH][PATCH] = {};
  for (int start = 0; start < K; start += DEPTH) {
    for (int i = threadIdx.x; i < TILE * DEPTH; i += THREADS) {
      const int row = first_row + i / DEPTH;
      const int k = start + i % DEPTH;
      a_tile[i % DEPTH][i / DEPTH] = row < M && k < K ? a[row * a_stride.row + k * a_stride.column] : 0.0f;
    }
    for (int i = threadIdx.x; i < DEPTH * TILE; i += THREADS) {
      const int k = start + i / TILE;
      const int column = first_column + i % TILE;
      b_tile[i / TILE][i % TILE] =
          k < K && column < N ? b[k * b_stride.row + column * b_stride.column] : 0.0f;
    }
    __syncthreads();

#pragma unroll 2
    for (int k = 0; k < DEPTH; ++k) {
      for (int i = 0; i < PATCH; ++i) {
        for (int j = 0; j < PATCH; ++j) acc[i][j] += a_tile[k][patch_row + i] * b_tile[k][patch_column + j];
      }
    }
    __syncthreads();
  }

  const float product_scale = *alpha;
  const float addend_scale = *beta;
#pragma unroll
  for (int i = 0; i < PATCH; ++i) {
    const int row = first_row + patch_row + i;
#pragma unroll
    for (int j = 0; j < PATCH; ++j) {
      const int column = first_column + patch_column + j;
      if (row < M && column < N) {
        const float addend = c[row * c_stride.row + column * c_stride.column];
        out[row * N + column] = product_scale * acc[i][j] + addend_scale * addend;
      }
    }
  }
}
