constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct Strides { long long batch, channel, position; };

template <int WARPS>
__device__ float block_sum(float x, float* scratch) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x += __shfl_down_sync(ALL_LANES, x, offset);
  if (threadIdx.x % LANES == 0) scratch[threadIdx.x / LANES] = x;
  __syncthreads();
  float total = 0.0f;
  for (int w = 0; w < WARPS; ++w) total += scratch[w];
  return total;
}

// One block for each channel.
template <int THREADS>
__global__ void batch_norm(const float* x, Strides stride, const float* weight, const float* bias,
                           const float* running_mean, const float* running_var, float* y, float* new_mean,
                           float* new_var, int B, int C, int S, float momentum, float eps) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float scratch[WARPS];
  const int channel = blockIdx.x;
  const int n = B * S;
  x += channel * stride.channel;

  // Values are measured from the channel's first, so that a large mean costs no precision.
  const float origin = x[0];
  float sum = 0.0f;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += THREADS) {
    sum += x[i / S * stride.batch + i % S * stride.position] - origin;
  }
  const float shift = block_sum<WARPS>(sum, scratch) / n;
  __syncthreads();  // every thread has read the scratch before it is reused

  float squares = 0.0f;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float centred = x[i / S * stride.batch + i % S * stride.position] - origin - shift;
    squares += centred * centred;
  }
  squares = block_sum<WARPS>(squares, scratch);
  if (threadIdx.x == 0) {
    new_mean[channel] = (1.0f - momentum) * running_mean[channel] + momentum * (origin + shift);
    new_var[channel] = (1.0f - momentum) * running_var[channel] + momentum * squares / (n - 1);
  }

  const float gain = rsqrtf(squares / n + eps) * weight[channel];
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const int sample = i / S;
    const int position = i % S;
    const float centred = x[sample * stride.batch + position * stride.position] - origin - shift;
    y[(sample * C + channel) * S + position] = centred * gain + bias[channel];
  }
}
