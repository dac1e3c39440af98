#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int LANES = 32;

// A block for each row. Shared memory keeps the sums in fp32, since the stored residual has been rounded.
template <typename T, int THREADS>
__global__ void fused_add_rms_norm(T* x, T* residual, const T* weight, int n, float eps, float offset) {
  constexpr int WARPS = THREADS / LANES;
  extern __shared__ float hidden[];
  __shared__ float warp_sums[WARPS];
  const int base = blockIdx.x * n;

  float squares = 0.0f;
  for (int i = threadIdx.x; i < n; i += THREADS) {
    float sum = float(x[base + i]);
    if (residual != nullptr) {
      sum += float(residual[base + i]);
      residual[base + i] = T(sum);
    }
    hidden[i] = sum;
    squares += sum * sum;
  }
  for (int step = LANES / 2; step > 0; step /= 2) squares += __shfl_xor_sync(0xffffffffu, squares, step);
  if (threadIdx.x % LANES == 0) warp_sums[threadIdx.x / LANES] = squares;
  __syncthreads();

  float total = 0.0f;
  for (int warp = 0; warp < WARPS; ++warp) total += warp_sums[warp];
  const float scale = rsqrtf(total / n + eps);
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float gain = float(weight[i]) + offset;
    x[base + i] = T(hidden[i] * scale * gain);
  }
}
