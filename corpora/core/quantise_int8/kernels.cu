#include <cuda_fp16.h>

constexpr int LANES = 32;
constexpr float INT8_LIMIT = 127.0f;

__device__ float warp_max(float x) {
  for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, step));
  return x;
}

// A block for each row.
template <int THREADS>
__global__ void quantise_int8(const __half* x, signed char* q, float* scales, int n, float eps) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float partial[WARPS];
  const long long row = blockIdx.x;
  x += row * n;
  q += row * n;

  float own = 0.0f;
  for (int i = threadIdx.x; i < n; i += THREADS) own = fmaxf(own, fabsf(__half2float(x[i])));
  own = warp_max(own);
  if (threadIdx.x % LANES == 0) partial[threadIdx.x / LANES] = own;
  __syncthreads();
  float absmax = 0.0f;
  for (int w = 0; w < WARPS; ++w) absmax = fmaxf(absmax, partial[w]);

  const float scale = fmaxf(absmax, eps) / INT8_LIMIT;  // a row of zeros must not divide by zero
  if (threadIdx.x == 0) scales[row] = scale;
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float level = rintf(__half2float(x[i]) / scale);
    q[i] = (signed char)fminf(fmaxf(level, -INT8_LIMIT), INT8_LIMIT);
  }
}
