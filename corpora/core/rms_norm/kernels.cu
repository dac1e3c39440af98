constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ float warp_sum(float x) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x += __shfl_xor_sync(ALL_LANES, x, offset);
  return x;
}

// One block for each row, whose length is even. Dynamic shared memory keeps the row's sums in fp32,
// since the stored residual has been rounded.
template <int THREADS>
__global__ void rms_norm(const __nv_bfloat162* x, const __nv_bfloat162* residual,
                         const __nv_bfloat162* weight, __nv_bfloat162* y, __nv_bfloat162* new_residual,
                         int n, float eps) {
  constexpr int WARPS = THREADS / LANES;
  extern __shared__ float2 hidden[];
  __shared__ float warp_sums[WARPS];
  __shared__ float scale;
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int pairs = n / 2;
  const int base = blockIdx.x * pairs;

  float squares = 0.0f;
  for (int i = threadIdx.x; i < pairs; i += THREADS) {
    const float2 value = __bfloat1622float2(x[base + i]);
    const float2 skip = __bfloat1622float2(residual[base + i]);
    const float low = value.x + skip.x;
    const float high = value.y + skip.y;
    hidden[i] = make_float2(low, high);
    new_residual[base + i] = __floats2bfloat162_rn(low, high);
    squares += low * low + high * high;
  }
  squares = warp_sum(squares);
  if (lane == 0) warp_sums[warp] = squares;
  __syncthreads();

  if (warp == 0) {
    const float total = warp_sum(lane < WARPS ? warp_sums[lane] : 0.0f);
    if (lane == 0) scale = rsqrtf(total / n + eps);
  }
  __syncthreads();

  for (int i = threadIdx.x; i < pairs; i += THREADS) {
    const float2 gain = __bfloat1622float2(weight[i]);
    y[base + i] = __floats2bfloat162_rn(hidden[i].x * scale * gain.x, hidden[i].y * scale * gain.y);
  }
}
