// A block counts CHUNK values in shared memory, so that it needs one global atomic for each bin.
template <int BINS, int CHUNK>
__global__ void histogram(const float* x, int* counts, int n, float bins_per_unit) {
  __shared__ int local[BINS];
  for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) local[bin] = 0;
  __syncthreads();

  const int start = blockIdx.x * CHUNK;
  const int end = min(start + CHUNK, n);
  for (int i = start + threadIdx.x; i < end; i += blockDim.x) {
    const int bin = (int)(x[i] * bins_per_unit);
    atomicAdd(&local[min(max(bin, 0), BINS - 1)], 1);
  }
  __syncthreads();

  for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) atomicAdd(&counts[bin], local[bin]);
}
