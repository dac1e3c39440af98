constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// One block for each row. The cap bounds the exponents, so no maximum needs to be subtracted.
template <int THREADS>
__global__ void cross_entropy_backward(const float* dloss, const __half* logits, const long long* labels,
                                       __half* dlogits, int n, int ignore_index, float softcap) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float warp_sums[WARPS];
  const int row = blockIdx.x;
  const int label = labels[row];
  logits += row * n;
  dlogits += row * n;
  if (label == ignore_index) {
    for (int i = threadIdx.x; i < n; i += THREADS) dlogits[i] = __float2half(0.0f);
    return;
  }

  // The label's p - 1 is minus the share of the other classes, which does not cancel as p nears 1.
  float sum = 0.0f;
  for (int i = threadIdx.x; i < n; i += THREADS) {
    if (i != label) sum += expf(softcap * tanhf(__half2float(logits[i]) / softcap));
  }
  for (int offset = LANES / 2; offset > 0; offset /= 2) sum += __shfl_down_sync(ALL_LANES, sum, offset);
  if (threadIdx.x % LANES == 0) warp_sums[threadIdx.x / LANES] = sum;
  __syncthreads();
  float others = 0.0f;
  for (int w = 0; w < WARPS; ++w) others += warp_sums[w];
  const float target = expf(softcap * tanhf(__half2float(logits[label]) / softcap));
  const float scale = dloss[row] / (others + target);

  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float z = __half2float(logits[i]) / softcap;
    const float weight = i == label ? -others : expf(softcap * tanhf(z));
    const float tail = expf(-2.0f * fabsf(z));  // 1 - tanh(z)^2 would cancel where the cap bites
    dlogits[i] = __float2half(scale * weight * (4.0f * tail / ((1.0f + tail) * (1.0f + tail))));
  }
}
