constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// m2 is the sum of squared deviations from the mean.
struct Moments { float count, mean, m2; };

__device__ Moments merge(Moments a, Moments b) {
  if (b.count == 0.0f) return a;
  const float count = a.count + b.count;
  const float share = b.count / count;
  const float delta = b.mean - a.mean;
  return {count, a.mean + delta * share, a.m2 + b.m2 + delta * delta * a.count * share};
}

// Adds up the values that the first lanes hold, for every thread.
template <int WARPS>
__device__ float sum_over_warps(float x, float* scratch) {
  if (threadIdx.x % LANES == 0) scratch[threadIdx.x / LANES] = x;
  __syncthreads();
  float total = 0.0f;
  for (int w = 0; w < WARPS; ++w) total += scratch[w];
  return total;
}

// One block for each group of each sample.
template <int THREADS>
__global__ void group_norm(const __half* x, const __half* weight, const __half* bias, __half* y,
                           int channels, int positions, float eps) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float scratch[WARPS];
  const int group = blockIdx.x;
  const int n = channels * positions;
  const int base = (blockIdx.y * gridDim.x + group) * n;

  // Welford's method needs one pass, and does not cancel where the mean is large.
  Moments own = {0.0f, 0.0f, 0.0f};
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float value = __half2float(x[base + i]);
    const float delta = value - own.mean;
    own.count += 1.0f;
    own.mean += delta / own.count;
    own.m2 += delta * (value - own.mean);
  }
  for (int offset = LANES / 2; offset > 0; offset /= 2) {
    Moments other;
    other.count = __shfl_down_sync(ALL_LANES, own.count, offset);
    other.mean = __shfl_down_sync(ALL_LANES, own.mean, offset);
    other.m2 = __shfl_down_sync(ALL_LANES, own.m2, offset);
    own = merge(own, other);
  }

  // The warps merge all at once: first their means, then their deviations from the common mean.
  const float mean = sum_over_warps<WARPS>(own.count * own.mean, scratch) / n;
  __syncthreads();  // every thread has read the scratch before it is reused
  const float shift = own.mean - mean;
  const float variance = sum_over_warps<WARPS>(own.m2 + own.count * shift * shift, scratch) / n;
  const float rstd = rsqrtf(variance + eps);

  for (int i = threadIdx.x; i < n; i += THREADS) {
    const int channel = group * channels + i / positions;
    const float normed = (__half2float(x[base + i]) - mean) * rstd;
    y[base + i] = __float2half(normed * __half2float(weight[channel]) + __half2float(bias[channel]));
  }
}
