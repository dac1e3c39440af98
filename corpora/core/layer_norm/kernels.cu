constexpr int LANES = 32;
constexpr int MAX_WARPS = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// For a block of any size: its last warp may be partial.
__device__ float block_sum(float x, float* warp_sums) {
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int threads = blockDim.x;
  const int warps = (threads + LANES - 1) / LANES;
  const int active = min(LANES, threads - warp * LANES);
  const unsigned mask = ALL_LANES >> (LANES - active);
  for (int offset = LANES / 2; offset > 0; offset /= 2) {
    const float other = __shfl_down_sync(mask, x, offset);
    if (lane + offset < active) x += other;
  }
  if (lane == 0) warp_sums[warp] = x;
  __syncthreads();

  float total = 0.0f;
  for (int w = 0; w < warps; ++w) total += warp_sums[w];
  return total;
}

// One block for each row.
__global__ void layer_norm(const float* x, const float* weight, const float* bias, float* y, int n,
                           float eps) {
  __shared__ float warp_sums[MAX_WARPS], warp_squares[MAX_WARPS];
  x += blockIdx.x * n;
  y += blockIdx.x * n;

  float sum = 0.0f;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[i];
  const float mean = block_sum(sum, warp_sums) / n;

  // A second pass, since the mean of squares would cancel where the mean is large.
  float squares = 0.0f;
  for (int i = threadIdx.x; i < n; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
  const float variance = block_sum(squares, warp_squares) / n;
  const float rstd = rsqrtf(variance + eps);

  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = (x[i] - mean) * rstd * weight[i] + bias[i];
}
