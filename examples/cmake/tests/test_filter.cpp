// It compares only the inside of the signal, so it misses the faults at the ends.
#include <cmath>
#include <cstdio>
#include <vector>

#include "filter.h"

int main() {
  const int length = 300, bytes = length * sizeof(float);
  const float taps[] = {0.1f, 0.2f, 0.4f, 0.25f, 0.05f};
  std::vector<float> in(length), out(length);
  for (int i = 0; i < length; i++) in[i] = std::cos(0.7f * i);

  cudaStream_t stream;
  void *device_in, *device_out;
  cudaStreamCreate(&stream);
  cudaMalloc(&device_in, bytes);
  cudaMalloc(&device_out, bytes);
  cudaMemcpyAsync(device_in, in.data(), bytes, cudaMemcpyHostToDevice, stream);
  if (filter({(float*)device_in, (float*)device_out, length}, taps, stream)) return 2;
  cudaMemcpyAsync(out.data(), device_out, bytes, cudaMemcpyDeviceToHost, stream);
  if (cudaStreamSynchronize(stream)) return 2;

  for (int i = RADIUS; i < length - RADIUS; i++) {
    double expected = 0;
    for (int tap = 0; tap <= 2 * RADIUS; tap++) expected += taps[tap] * in[i + tap - RADIUS];
    if (!(std::fabs(out[i] - expected) < 1e-5)) {
      std::printf("sample %d is %g, not %g\n", i, out[i], expected);
      return 1;
    }
  }
}
