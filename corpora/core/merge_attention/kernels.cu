#include <cuda_bf16.h>

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// One warp for each row. There are at most 32 splits, so each lane finds the weight of one.
template <int WARPS>
__global__ void merge_attention(const __nv_bfloat162* partial, const float* partial_lse, __nv_bfloat162* o,
                                float* lse, long long split_stride, long long row_stride, int S, int M,
                                int pairs) {
  __shared__ float weights[WARPS][LANES];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int row = blockIdx.x * WARPS + warp;
  if (row >= M) return;

  const float own = lane < S ? partial_lse[lane * split_stride + row * row_stride] : -INFINITY;
  float top = own;
  for (int offset = LANES / 2; offset > 0; offset /= 2) {
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, offset));
  }

  // The leading split's weight of 1 stays out of the sum, where it would swallow small ones.
  const int leader = __ffs(__ballot_sync(ALL_LANES, own == top)) - 1;
  const float weight = expf(own - top);
  float rest = lane == leader ? 0.0f : weight;
  for (int offset = LANES / 2; offset > 0; offset /= 2) rest += __shfl_xor_sync(ALL_LANES, rest, offset);
  if (lane == 0) lse[row] = top + log1pf(rest);
  weights[warp][lane] = weight / (1.0f + rest);
  __syncwarp();

  for (int i = lane; i < pairs; i += LANES) {
    float low = 0.0f;
    float high = 0.0f;
    for (int s = 0; s < S; ++s) {
      const float2 value = __bfloat1622float2(partial[(s * M + row) * pairs + i]);
      low += weights[warp][s] * value.x;
      high += weights[warp][s] * value.y;
    }
    o[row * pairs + i] = __floats2bfloat162_rn(low, high);
  }
}
