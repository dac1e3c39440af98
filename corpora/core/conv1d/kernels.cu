#include <cuda_bf16.h>

constexpr int WIDTH = 4;
constexpr int HALO = WIDTH - 1;

// A block takes TILE steps of one channel, and also needs the HALO steps before them.
template <int TILE, int THREADS>
__global__ void causal_conv1d(const __nv_bfloat16* x, const __nv_bfloat16* weight, const __nv_bfloat16* bias,
                              __nv_bfloat16* y, int C, int T) {
  __shared__ float window[HALO + TILE];
  const int channel = blockIdx.y;
  const int start = blockIdx.x * TILE;
  const int steps = min(TILE, T - start);
  const long long row = (long long)blockIdx.z * C + channel;
  x += row * T;
  y += row * T;

  for (int i = threadIdx.x; i < HALO + steps; i += THREADS) {
    const int t = start + i - HALO;
    window[i] = t >= 0 ? __bfloat162float(x[t]) : 0.0f;
  }
  float taps[WIDTH];
  for (int k = 0; k < WIDTH; ++k) taps[k] = __bfloat162float(weight[channel * WIDTH + k]);
  const float shift = __bfloat162float(bias[channel]);
  __syncthreads();

  for (int i = threadIdx.x; i < steps; i += THREADS) {
    float acc = shift;
    for (int k = 0; k < WIDTH; ++k) acc += taps[k] * window[i + k];
    y[start + i] = __float2bfloat16(acc / (1.0f + expf(-acc)));
  }
}
