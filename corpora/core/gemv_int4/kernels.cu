#include <cuda_fp16.h>

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int BITS = 4;
constexpr int PACK = 8;  // weights in a word
constexpr int GROUP = 64;

// The activations that go with one word, fetched in a single load.
struct __align__(16) Activations { __half at[PACK]; };

// A warp takes one row's words in one split of K, and adds their share to a sum that starts at zero.
template <int WARPS>
__global__ void gemv_int4(const Activations* x, const int* packed, const __half* scales,
                          const unsigned char* zeros, float* sums, int N, int K) {
  const int lane = threadIdx.x % LANES;
  const int row = blockIdx.x * WARPS + threadIdx.x / LANES;
  if (row >= N) return;
  const int words = K / PACK;
  const int groups = (K + GROUP - 1) / GROUP;
  const int per_split = (words + gridDim.y - 1) / gridDim.y;
  const int begin = blockIdx.y * per_split;
  const int end = min(begin + per_split, words);

  float sum = 0.0f;
#pragma unroll 1
  for (int w = begin + lane; w < end; w += LANES) {
    const int word = packed[row * words + w];
    const int group = row * groups + w * PACK / GROUP;
    const int zero = zeros[group];
    const Activations values = x[w];
    float dot = 0.0f;
    for (int i = 0; i < PACK; ++i) {
      const int code = (word >> (i * BITS)) & 0xf;
      dot += (float)(code - zero) * __half2float(values.at[i]);
    }
    sum += dot * __half2float(scales[group]);
  }
  for (int offset = LANES / 2; offset > 0; offset /= 2) sum += __shfl_down_sync(ALL_LANES, sum, offset);
  if (lane == 0) atomicAdd(&sums[row], sum);
}
