#include <cuda_bf16.h>

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ float warp_sum(float x) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x += __shfl_down_sync(ALL_LANES, x, offset);
  return x;
}

// A block takes ROWS rows in turn, and adds their share of dweight to its own row of `partial`,
// which starts at zero.
template <int ROWS, int THREADS>
__global__ void rms_norm_backward(const __nv_bfloat16* dy, const __nv_bfloat16* x,
                                  const __nv_bfloat16* weight, __nv_bfloat16* dx, float* partial, int m,
                                  int n, float eps) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float warp_squares[WARPS], warp_products[WARPS];
  const int first = blockIdx.x * ROWS;
  const int end = min(first + ROWS, m);
  partial += blockIdx.x * n;

  for (int row = first; row < end; ++row) {
    const int base = row * n;
    float squares = 0.0f;
    float products = 0.0f;
#pragma unroll 1
    for (int i = threadIdx.x; i < n; i += THREADS) {
      const float value = __bfloat162float(x[base + i]);
      squares += value * value;
      products += __bfloat162float(dy[base + i]) * __bfloat162float(weight[i]) * value;
    }
    squares = warp_sum(squares);
    products = warp_sum(products);
    if (threadIdx.x % LANES == 0) {
      warp_squares[threadIdx.x / LANES] = squares;
      warp_products[threadIdx.x / LANES] = products;
    }
    __syncthreads();

    float row_squares = 0.0f;
    float row_products = 0.0f;
    for (int w = 0; w < WARPS; ++w) {
      row_squares += warp_squares[w];
      row_products += warp_products[w];
    }
    __syncthreads();  // every thread has read the sums before the next row's replace them

    const float rstd = rsqrtf(row_squares / n + eps);
    const float projection = row_products * rstd / n;
#pragma unroll 1
    for (int i = threadIdx.x; i < n; i += THREADS) {
      const float upstream = __bfloat162float(dy[base + i]);
      const float normed = __bfloat162float(x[base + i]) * rstd;
      dx[base + i] = __float2bfloat16(rstd * (upstream * __bfloat162float(weight[i]) - normed * projection));
      partial[i] += upstream * normed;
    }
  }
}

__global__ void sum_partials(const float* partial, float* dweight, int parts, int n) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= n) return;
  float sum = 0.0f;
  for (int part = 0; part < parts; ++part) sum += partial[part * n + column];
  dweight[column] = sum;
}
