#include <cuda_fp16.h>

template <int D>
__device__ void load_rows(float (*tile)[D + 1], const __half* source, int rows) {
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * D; i += blockDim.x) tile[i / D][i % D] = __half2float(source[i]);
}

// A block keeps KEYS keys of one head and walks over the queries, with a thread for each element of its dk
// and dv. Every block has a share of dq, which starts at zero.
template <int D, int QUERIES, int KEYS>
__global__ void attention_backward(const __half* q, const __half* k, const __half* v, const __half* dout,
                                   const float* lse, const float* delta, float* dq, __half* dk, __half* dv,
                                   int T, int S, float scale) {
  constexpr int THREADS = KEYS * D;
  __shared__ float keys[KEYS][D + 1], values[KEYS][D + 1];  // padded against bank conflicts
  __shared__ float queries[QUERIES][D + 1], upstream[QUERIES][D + 1];
  __shared__ float p[QUERIES][KEYS], ds[QUERIES][KEYS];
  const int tid = threadIdx.x;
  const int own_row = tid / D;
  const int channel = tid % D;
  const int head = blockIdx.y;
  const int first_key = blockIdx.x * KEYS;
  const int key_count = min(KEYS, S - first_key);
  const int key_base = (head * S + first_key) * D;
  load_rows<D>(keys, k + key_base, key_count);
  load_rows<D>(values, v + key_base, key_count);

  float dk_sum = 0.0f;
  float dv_sum = 0.0f;
  for (int start = 0; start < T; start += QUERIES) {
    const int query_count = min(QUERIES, T - start);
    const int first_query = head * T + start;
    load_rows<D>(queries, q + first_query * D, query_count);
    load_rows<D>(upstream, dout + first_query * D, query_count);
    __syncthreads();

#pragma unroll 1
    for (int pair = tid; pair < query_count * key_count; pair += THREADS) {
      const int i = pair / key_count;
      const int j = pair % key_count;
      float score = 0.0f;
      float dp = 0.0f;
      for (int d = 0; d < D; ++d) {
        score += queries[i][d] * keys[j][d];
        dp += upstream[i][d] * values[j][d];
      }
      const float weight = expf(score * scale - lse[first_query + i]);
      p[i][j] = weight;
      ds[i][j] = weight * (dp - delta[first_query + i]) * scale;
    }
    __syncthreads();

    if (own_row < key_count) {
      for (int i = 0; i < query_count; ++i) {
        dk_sum += ds[i][own_row] * queries[i][channel];
        dv_sum += p[i][own_row] * upstream[i][channel];
      }
    }
#pragma unroll 1
    for (int i = own_row; i < query_count; i += KEYS) {
      float share = 0.0f;
      for (int j = 0; j < key_count; ++j) share += ds[i][j] * keys[j][channel];
      atomicAdd(&dq[(first_query + i) * D + channel], share);
    }
    __syncthreads();
  }

  if (own_row < key_count) {
    dk[key_base + tid] = __float2half(dk_sum);
    dv[key_base + tid] = __float2half(dv_sum);
  }
}
