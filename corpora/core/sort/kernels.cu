constexpr int LANES = 32;
constexpr int MAX_LENGTH = 256;

// One block for each row, which is padded to a power of two, and one thread for each pair in it.
__global__ void bitonic_sort(const float* x, float* values, int* indices, long long row_stride,
                             long long column_stride, int n, int padded) {
  __shared__ float keys[MAX_LENGTH];
  __shared__ int origins[MAX_LENGTH];
  const int tid = threadIdx.x;
  const int row = blockIdx.x;

  // A thread loads the pair that it compares first, so it need not wait for the others.
  for (int j = 0; j < 2; ++j) {
    const int i = 2 * tid + j;
    keys[i] = i < n ? x[row * row_stride + i * column_stride] : INFINITY;
    origins[i] = i;
  }

  for (int size = 2; size <= padded; size *= 2) {
    for (int gap = size / 2; gap > 0; gap /= 2) {
      const int low = 2 * tid - (tid & (gap - 1));
      const int high = low + gap;
      const bool ascending = (low & size) == 0;
      const float first = keys[low];
      const float second = keys[high];
      if (ascending ? first > second : first < second) {
        keys[low] = second;
        keys[high] = first;
        const int origin = origins[low];
        origins[low] = origins[high];
        origins[high] = origin;
      }

      // At gaps of up to 32, a warp keeps to its own 64 elements.
      const int next_gap = gap > 1 ? gap / 2 : size;
      if (gap > LANES || next_gap > LANES) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }

  for (int i = tid; i < n; i += blockDim.x) {
    values[row * n + i] = keys[i];
    indices[row * n + i] = origins[i];
  }
}
