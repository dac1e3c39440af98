template <int THREADS>
__global__ void row_sum(const float* x, float* sums, int n) {
  __shared__ float partial[THREADS];
  float sum = 0.0f;
  for (int i = threadIdx.x; i < n; i += THREADS) sum += x[blockIdx.x * n + i];
  partial[threadIdx.x] = sum;
  for (int step = THREADS / 2; step > 0; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}
