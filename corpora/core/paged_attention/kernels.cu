#include <cuda_bf16.h>

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int PAGE = 16;
constexpr int MAX_D = 128;
constexpr int OWN = MAX_D / LANES;

// A block for each head of a sequence. Its warps take the pages in turn, each with a softmax of its own,
// and these are merged at the end. Slots outside the window may hold anything, so they are never read.
template <int WARPS>
__global__ void paged_attention(const __nv_bfloat16* q, const __nv_bfloat16* k_cache,
                                const __nv_bfloat16* v_cache, const int* block_table, const int* lengths,
                                const int* window, __nv_bfloat16* o, int H, int D, int table_stride,
                                float scale) {
  __shared__ float query[MAX_D];
  __shared__ float weights[WARPS][PAGE];
  __shared__ float tops[WARPS], totals[WARPS], partial[WARPS][MAX_D];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int head = blockIdx.x;
  const int batch = blockIdx.y;
  const int length = lengths[batch];
  const int oldest = max(length - *window, 0);
  const int pages = (length + PAGE - 1) / PAGE;
  q += (batch * H + head) * D;
  o += (batch * H + head) * D;

  for (int d = threadIdx.x; d < D; d += blockDim.x) query[d] = __bfloat162float(q[d]) * scale;
  __syncthreads();

  float acc[OWN] = {};
  float top = -INFINITY;
  float total = 0.0f;
  for (int page = oldest / PAGE + warp; page < pages; page += WARPS) {
    const long long block = block_table[batch * table_stride + page];
    const long long origin = (block * PAGE * H + head) * D;
    const int begin = max(oldest - page * PAGE, 0);
    const int end = min(length - page * PAGE, PAGE);

    // Two lanes score each slot: one takes the even channels, and one the odd.
    const int slot = lane % PAGE;
    const bool visible = slot >= begin && slot < end;
    float dot = 0.0f;
    if (visible) {
      const __nv_bfloat16* key = k_cache + origin + slot * H * D;
      for (int d = lane / PAGE; d < D; d += 2) dot += query[d] * __bfloat162float(key[d]);
    }
    dot += __shfl_xor_sync(ALL_LANES, dot, PAGE);
    const float score = visible ? dot : -INFINITY;

    float new_top = fmaxf(top, score);
    for (int step = PAGE / 2; step > 0; step /= 2) {
      new_top = fmaxf(new_top, __shfl_xor_sync(ALL_LANES, new_top, step));
    }
    const float rescale = __expf(top - new_top);
    top = new_top;
    total *= rescale;
    for (int i = 0; i < OWN; ++i) acc[i] *= rescale;
    if (lane < PAGE) weights[warp][lane] = __expf(score - top);
    __syncwarp();

#pragma unroll 1
    for (int j = begin; j < end; ++j) {
      const __nv_bfloat16* value = v_cache + origin + j * H * D;
      const float weight = weights[warp][j];
      total += weight;
      for (int i = 0; i < OWN; ++i) {
        const int d = i * LANES + lane;
        if (d < D) acc[i] += weight * __bfloat162float(value[d]);
      }
    }
    __syncwarp();
  }

  for (int i = 0; i < OWN; ++i) partial[warp][i * LANES + lane] = acc[i];
  if (lane == 0) {
    tops[warp] = top;
    totals[warp] = total;
  }
  __syncthreads();

  // A warp that had no page has a maximum of minus infinity, and so no share.
  float overall = -INFINITY;
  for (int w = 0; w < WARPS; ++w) overall = fmaxf(overall, tops[w]);
  for (int d = threadIdx.x; d < D; d += blockDim.x) {
    float numerator = 0.0f;
    float denominator = 0.0f;
    for (int w = 0; w < WARPS; ++w) {
      const float share = __expf(tops[w] - overall);
      numerator += share * partial[w][d];
      denominator += share * totals[w];
    }
    o[d] = __float2bfloat16(numerator / denominator);
  }
}
