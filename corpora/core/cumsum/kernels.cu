constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// One block for each row, which it scans a tile at a time.
template <int THREADS>
__global__ void cumsum(const float* x, float* y, int n) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float warp_totals[WARPS];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  x += blockIdx.x * n;
  y += blockIdx.x * n;

  float carry = 0.0f;
  for (int start = 0; start < n; start += THREADS) {
    const int i = start + threadIdx.x;
    float sum = i < n ? x[i] : 0.0f;
    for (int offset = 1; offset < LANES; offset *= 2) {
      const float earlier = __shfl_up_sync(ALL_LANES, sum, offset);
      if (lane >= offset) sum += earlier;
    }
    if (lane == LANES - 1) warp_totals[warp] = sum;
    __syncthreads();

    float tile_total = 0.0f;
    for (int w = 0; w < WARPS; ++w) {
      if (w == warp) sum += tile_total;
      tile_total += warp_totals[w];
    }
    if (i < n) y[i] = carry + sum;
    carry += tile_total;
    __syncthreads();  // the next tile overwrites the totals
  }
}
