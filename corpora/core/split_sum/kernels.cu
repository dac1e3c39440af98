constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// Only lane 0 gets the sum.
__device__ float warp_sum(float x) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x += __shfl_down_sync(ALL_LANES, x, offset);
  return x;
}

// Each block sums one chunk of a row, and the last of the row's blocks to finish adds up their partials.
// `tickets` starts at zero, and a row has at most 32 blocks.
template <int THREADS>
__global__ void split_sum(const float* x, volatile float* partials, int* tickets, float* sums, int n) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float warp_sums[WARPS];
  __shared__ bool is_last;
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int split = blockIdx.x;
  const int splits = gridDim.x;
  const int row = blockIdx.y;
  const int chunk = (n + splits - 1) / splits;
  const int start = split * chunk;
  const int end = min(start + chunk, n);
  x += row * n;
  partials += row * splits;

  // Kahan summation, because a thread may add tens of thousands of terms.
  float sum = 0.0f;
  float compensation = 0.0f;
  for (int i = start + threadIdx.x; i < end; i += THREADS) {
    const float term = x[i] - compensation;
    const float next = sum + term;
    compensation = (next - sum) - term;
    sum = next;
  }
  sum = warp_sum(sum);
  if (lane == 0) warp_sums[warp] = sum;
  __syncthreads();

  if (threadIdx.x == 0) {
    float partial = 0.0f;
    for (int w = 0; w < WARPS; ++w) partial += warp_sums[w];
    partials[split] = partial;
    __threadfence();  // the partial must be visible before the ticket is
    const int ticket = atomicAdd(&tickets[row], 1);
    is_last = ticket == splits - 1;
  }
  __syncthreads();

  if (is_last && warp == 0) {
    __threadfence();  // and the others' partials are read only after their tickets
    const float total = warp_sum(lane < splits ? partials[lane] : 0.0f);
    if (lane == 0) sums[row] = total;
  }
}
