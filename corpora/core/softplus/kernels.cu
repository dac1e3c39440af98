// A block takes THREADS * ITEMS elements, with neighbouring threads on neighbouring ones.
template <int THREADS, int ITEMS>
__global__ void softplus(const float* x, const float* beta_ptr, float* y, int n, float threshold) {
  const float beta = *beta_ptr;
  const int first = blockIdx.x * THREADS * ITEMS + threadIdx.x;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int i = first + item * THREADS;
    if (i < n) {
      const float value = x[i];
      const float scaled = beta * value;
      // The threshold keeps expf from overflowing; log1pf keeps the tiny results of negative inputs.
      y[i] = scaled > threshold ? value : log1pf(expf(scaled)) / beta;
    }
  }
}
