constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ float warp_max(float x) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, offset));
  return x;
}

__device__ float warp_sum(float x) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x += __shfl_xor_sync(ALL_LANES, x, offset);
  return x;
}

// One warp for each row. A single pass finds the maximum and the sum, which is rescaled as the maximum grows.
template <int ROWS, int ITEMS>
__global__ void softmax(const __half* x, const float* temperature, __half* y, int m, int n) {
  const int lane = threadIdx.x % LANES;
  const int row = blockIdx.x * ROWS + threadIdx.x / LANES;
  if (row >= m) return;
  x += row * n;
  y += row * n;
  const float scale = 1.0f / *temperature;

  float top = -INFINITY;
  float sum = 0.0f;
  for (int start = 0; start < n; start += LANES * ITEMS) {
    float values[ITEMS];
    float new_top = top;
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) {
      const int i = start + j * LANES + lane;
      values[j] = i < n ? __half2float(x[i]) : -INFINITY;
      new_top = fmaxf(new_top, values[j]);
    }
    new_top = warp_max(new_top);
    sum *= expf((top - new_top) * scale);
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) sum += expf((values[j] - new_top) * scale);
    top = new_top;
  }
  const float total = warp_sum(sum);

  for (int i = lane; i < n; i += LANES) y[i] = __float2half(expf((__half2float(x[i]) - top) * scale) / total);
}
