#include "filter.h"

__constant__ float device_taps[2 * RADIUS + 1];

__global__ void filter_kernel(Signal signal) {
  extern __shared__ float window[];
  const int first = blockIdx.x * blockDim.x - RADIUS;
  for (int i = threadIdx.x; i < blockDim.x + 2 * RADIUS; i += blockDim.x) {
    const int at = first + i;
    window[i] = at >= 0 && at < signal.length ? signal.in[at] : 0.0f;
  }
  __syncthreads();
  float total = 0.0f;
  for (int tap = 0; tap <= 2 * RADIUS; tap++) total += device_taps[tap] * window[threadIdx.x + tap];
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < signal.length) signal.out[at] = total;
}

cudaError_t filter(Signal signal, const float* taps, cudaStream_t stream) {
  const int threads = 128;
  cudaMemcpyToSymbolAsync(device_taps, taps, sizeof device_taps, 0, cudaMemcpyHostToDevice, stream);
  cudaLaunchConfig_t config = {};
  config.gridDim = (signal.length + threads - 1) / threads;
  config.blockDim = threads;
  config.dynamicSmemBytes = (threads + 2 * RADIUS) * sizeof(float);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, filter_kernel, signal);
}
