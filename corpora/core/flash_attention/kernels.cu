#include <cuda_fp16.h>

constexpr float LN2 = 0.6931471805599453f;

// A block takes QUERIES rows of one head, and passes the keys and values through shared memory.
// TEAM adjacent lanes divide a row's D channels. `scale` includes log2(e), so scores are in base 2.
template <int D, int QUERIES, int KEYS, int TEAM>
__global__ void flash_attention(const __half* q, const __half* k, const __half* v, __half* o, float* lse,
                                int heads, int group, int T, float scale) {
  constexpr int THREADS = QUERIES * TEAM;
  constexpr int OWN = D / TEAM;
  __shared__ __align__(16) float keys[KEYS][D];
  __shared__ __align__(16) float values[KEYS][D];
  __shared__ float scores[KEYS][THREADS];  // a column for each thread
  const int tid = threadIdx.x;
  const int first_row = blockIdx.x * QUERIES;
  const int row = first_row + tid / TEAM;
  const int first_channel = tid % TEAM * OWN;
  const long long batch = blockIdx.z;
  const long long head = batch * heads + blockIdx.y;
  const long long kv_head = batch * (heads / group) + blockIdx.y / group;
  const long long cell = (head * T + row) * D + first_channel;
  k += kv_head * T * D;
  v += kv_head * T * D;

  float query[OWN];
  for (int d = 0; d < OWN; ++d) query[d] = row < T ? __half2float(q[cell + d]) * scale : 0.0f;

  float acc[OWN] = {};
  float top = -INFINITY;
  float total = 0.0f;
  const int end = min(first_row + QUERIES, T);  // no row of this block sees a later key
  for (int start = 0; start < end; start += KEYS) {
    const int count = min(KEYS, end - start);
#pragma unroll 1
    for (int i = tid; i < count * D; i += THREADS) {
      keys[i / D][i % D] = __half2float(k[start * D + i]);
      values[i / D][i % D] = __half2float(v[start * D + i]);
    }
    __syncthreads();

    float new_top = top;
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      float dot = 0.0f;
      for (int d = 0; d < OWN; ++d) dot += query[d] * keys[j][first_channel + d];
      for (int step = TEAM / 2; step > 0; step /= 2) dot += __shfl_xor_sync(0xffffffffu, dot, step);
      const float score = start + j <= row ? dot : -INFINITY;
      scores[j][tid] = score;
      new_top = fmaxf(new_top, score);
    }

    // Every row sees key 0, so the maximum is finite from the first tile on.
    const float rescale = exp2f(top - new_top);
    top = new_top;
    total *= rescale;
    for (int d = 0; d < OWN; ++d) acc[d] *= rescale;
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const float weight = exp2f(scores[j][tid] - top);
      total += weight;
      for (int d = 0; d < OWN; ++d) acc[d] += weight * values[j][first_channel + d];
    }
    __syncthreads();
  }

  if (row >= T) return;
  const float inverse = 1.0f / total;
  for (int d = 0; d < OWN; ++d) o[cell + d] = __float2half(acc[d] * inverse);
  if (tid % TEAM == 0) lse[head * T + row] = top * LN2 + logf(total);
}
