#include <cuda_fp16.h>

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// A thread for each column of a bag. A warp reads 32 indices at once and passes them round, so lanes
// beyond the last column must stay in the loop.
__global__ void embedding_bag(const __half* table, const int* indices, const int* offsets, __half* out, int D,
                              long long row_stride, long long column_stride) {
  const int bag = blockIdx.x;
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  const int lane = threadIdx.x % LANES;
  const int end = offsets[bag + 1];

  float sum = 0.0f;
  int count = 0;
  for (int start = offsets[bag]; start < end; start += LANES) {
    const int index = start + lane < end ? indices[start + lane] : -1;
    count += __popc(__ballot_sync(ALL_LANES, index >= 0));
    const int entries = min(LANES, end - start);
    float partial = 0.0f;  // summing in two levels keeps a long bag accurate
    for (int i = 0; i < entries; ++i) {
      const long long row = __shfl_sync(ALL_LANES, index, i);
      if (row >= 0 && column < D) partial += __half2float(table[row * row_stride + column * column_stride]);
    }
    sum += partial;
  }
  if (column < D) out[bag * D + column] = __float2half(sum / max(count, 1));
}
