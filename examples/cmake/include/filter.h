#pragma once
#include <cuda_runtime_api.h>

constexpr int RADIUS = 2;

struct Signal {
  const float* in;
  float* out;
  int length;
};

// Filters a signal on the device with 2 * RADIUS + 1 taps. Samples beyond its ends count as zeros.
cudaError_t filter(Signal signal, const float* taps, cudaStream_t stream);
