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

// One block for each row. Logits are taken relative to the largest, so that expf cannot overflow.
template <int THREADS>
__global__ void cross_entropy(const __nv_bfloat16* logits, long long row_stride, long long column_stride,
                              const long long* labels, float* loss, int n, int ignore_index,
                              float smoothing) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float warp_tops[WARPS], warp_weights[WARPS], warp_logits[WARPS];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int row = blockIdx.x;
  const long long label = labels[row];
  if (label == ignore_index) {
    if (threadIdx.x == 0) loss[row] = 0.0f;
    return;
  }
  logits += row * row_stride;

  float top = -INFINITY;
  for (int i = threadIdx.x; i < n; i += THREADS) {
    top = fmaxf(top, __bfloat162float(logits[i * column_stride]));
  }
  top = warp_max(top);
  if (lane == 0) warp_tops[warp] = top;
  __syncthreads();
  for (int w = 0; w < WARPS; ++w) top = fmaxf(top, warp_tops[w]);

  float weight_sum = 0.0f;
  float logit_sum = 0.0f;
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float shifted = __bfloat162float(logits[i * column_stride]) - top;
    weight_sum += expf(shifted);
    logit_sum += shifted;
  }
  weight_sum = warp_sum(weight_sum);
  logit_sum = warp_sum(logit_sum);
  if (lane == 0) {
    warp_weights[warp] = weight_sum;
    warp_logits[warp] = logit_sum;
  }
  __syncthreads();

  if (threadIdx.x == 0) {
    for (int w = 1; w < WARPS; ++w) {
      weight_sum += warp_weights[w];
      logit_sum += warp_logits[w];
    }
    const float target = __bfloat162float(logits[label * column_stride]) - top;
    loss[row] = logf(weight_sum) - (1.0f - smoothing) * target - smoothing * logit_sum / n;
  }
}
