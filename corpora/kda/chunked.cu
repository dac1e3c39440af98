// Kimi Delta Attention in chunks. A block owns 32 value columns of one head, a lane one of them.
// With G the base-2 log decay summed from the start of the chunk, S the incoming state and
// M(x)[i][j] = sum_d x[i][d] k[j][d] 2^(G[i][d] - G[j][d]):
//
//   u[i] = beta[i] (v[i] - S'(k[i] 2^G[i]) - sum_{j<i} M(k)[i][j] u[j])
//   o[i] = scale (S'(q[i] 2^G[i]) + sum_{j<=i} M(q)[i][j] u[j])
//   S    = 2^G[last] S + sum_j (k[j] 2^(G[last] - G[j])) u[j]'
//
// No exponent above is positive, so nothing overflows however strong the decay.
// Key channels pass through shared memory in slabs of 32.

constexpr int LANES = 32;
constexpr int PITCH = LANES + 1;  // keeps a column of a slab out of a single bank
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2E = 1.4426950408889634f;

struct Strides { long long batch, token, head, channel; };
struct StateStrides { long long batch, head, key, value; };

__device__ float warp_sum(float x) {
  for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// Copies `tokens` rows of up to 32 channels, and pads each row with zeros.
template <int WARPS>
__device__ void load_slab(float (*slab)[PITCH], const float* source, Strides stride, int start,
                          int tokens, int first, int channels) {
  const int lane = threadIdx.x % LANES;
  const int channel = first + lane;
#pragma unroll 1
  for (int i = threadIdx.x / LANES; i < tokens; i += WARPS) {
    slab[i][lane] = channel < channels ? source[(start + i) * stride.token + channel * stride.channel] : 0.0f;
  }
}

// Turns a slab of natural log decays into running base-2 sums over its tokens.
template <int WARPS>
__device__ void accumulate_decay(float (*decay)[PITCH], int tokens) {
  const int lane = threadIdx.x % LANES;
#pragma unroll 1
  for (int d = threadIdx.x / LANES; d < LANES; d += WARPS) {
    float carry = 0.0f;
#pragma unroll 1
    for (int base = 0; base < tokens; base += LANES) {
      const int i = base + lane;
      float sum = i < tokens ? decay[i][d] * LOG2E : 0.0f;
      for (int step = 1; step < LANES; step *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += earlier;
      }
      sum += carry;
      if (i < tokens) decay[i][d] = sum;
      carry = __shfl_sync(ALL_LANES, sum, LANES - 1);
    }
  }
}

template <int CHUNK, int WARPS>
__global__ void kda_chunked(const float* q, Strides q_stride, const float* k, Strides k_stride,
                            const float* v, Strides v_stride, const float* g, Strides g_stride,
                            const float* beta, Strides beta_stride,
                            const float* initial_state, StateStrides state_stride,
                            float* o, float* final_state, int T, int H, int K, int V, float scale) {
  __shared__ float queries[CHUNK][PITCH], keys[CHUNK][PITCH], decay[CHUNK][PITCH];
  __shared__ float update[CHUNK][PITCH], recalled[CHUNK][LANES];
  extern __shared__ float dynamic[];
  float* key_scores = dynamic;                         // M(k)
  float* query_scores = key_scores + CHUNK * CHUNK;    // M(q)
  float* state = query_scores + CHUNK * CHUNK;         // [K][LANES]

  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int first_column = blockIdx.x * LANES;
  const int column = first_column + lane;
  const long long head = blockIdx.y;
  const long long batch = blockIdx.z;
  q += batch * q_stride.batch + head * q_stride.head;
  k += batch * k_stride.batch + head * k_stride.head;
  v += batch * v_stride.batch + head * v_stride.head;
  g += batch * g_stride.batch + head * g_stride.head;
  beta += batch * beta_stride.batch + head * beta_stride.head;
  initial_state += batch * state_stride.batch + head * state_stride.head;

#pragma unroll 1
  for (int d = warp; d < K; d += WARPS) {
    state[d * LANES + lane] = column < V ? initial_state[d * state_stride.key + column * state_stride.value] : 0.0f;
  }

  for (int start = 0; start < T; start += CHUNK) {
    const int tokens = min(CHUNK, T - start);
    load_slab<WARPS>(update, v, v_stride, start, tokens, first_column, V);
#pragma unroll 1
    for (int i = warp; i < tokens; i += WARPS) {
      recalled[i][lane] = 0.0f;
#pragma unroll 1
      for (int j = lane; j <= i; j += LANES) {
        key_scores[i * CHUNK + j] = 0.0f;
        query_scores[i * CHUNK + j] = 0.0f;
      }
    }

    // The scores, and what each token reads from the incoming state. A row belongs to one warp.
    for (int first = 0; first < K; first += LANES) {
      const int channels = min(LANES, K - first);
      load_slab<WARPS>(queries, q, q_stride, start, tokens, first, K);
      load_slab<WARPS>(keys, k, k_stride, start, tokens, first, K);
      load_slab<WARPS>(decay, g, g_stride, start, tokens, first, K);
      __syncthreads();
      accumulate_decay<WARPS>(decay, tokens);
      __syncthreads();
      for (int i = warp; i < tokens; i += WARPS) {
        for (int j = lane; j < i; j += LANES) {
          float with_key = 0.0f;
          float with_query = 0.0f;
#pragma unroll 1
          for (int d = 0; d < channels; ++d) {
            const float faded = keys[j][d] * exp2f(decay[i][d] - decay[j][d]);
            with_key += keys[i][d] * faded;
            with_query += queries[i][d] * faded;
          }
          key_scores[i * CHUNK + j] += with_key;
          query_scores[i * CHUNK + j] += with_query;
        }
        const float diagonal = warp_sum(queries[i][lane] * keys[i][lane]);
        if (lane == 0) query_scores[i * CHUNK + i] += diagonal;

        float predicted = 0.0f;
        float answer = 0.0f;
#pragma unroll 1
        for (int d = 0; d < channels; ++d) {
          const float faded = state[(first + d) * LANES + lane] * exp2f(decay[i][d]);
          predicted += keys[i][d] * faded;
          answer += queries[i][d] * faded;
        }
        update[i][lane] -= predicted;
        recalled[i][lane] += answer;
      }
      __syncthreads();
    }

    // Forward substitution: each row needs all the rows before it, so one warp does it.
    if (warp == 0) {
      for (int i = 0; i < tokens; ++i) {
        float written = 0.0f;
#pragma unroll 1
        for (int j = 0; j < i; ++j) written += key_scores[i * CHUNK + j] * update[j][lane];
        update[i][lane] = beta[(start + i) * beta_stride.token] * (update[i][lane] - written);
      }
    }
    __syncthreads();

    for (int i = warp; i < tokens; i += WARPS) {
      float answer = recalled[i][lane];
#pragma unroll 1
      for (int j = 0; j <= i; ++j) answer += query_scores[i * CHUNK + j] * update[j][lane];
      if (column < V) o[((batch * T + start + i) * H + head) * V + column] = answer * scale;
    }

    // Carry the state to the end of the chunk.
    const int last = tokens - 1;
    for (int first = 0; first < K; first += LANES) {
      const int channels = min(LANES, K - first);
      load_slab<WARPS>(keys, k, k_stride, start, tokens, first, K);
      load_slab<WARPS>(decay, g, g_stride, start, tokens, first, K);
      __syncthreads();
      accumulate_decay<WARPS>(decay, tokens);
      __syncthreads();
      for (int d = warp; d < channels; d += WARPS) {
        float added = 0.0f;
#pragma unroll 1
        for (int j = 0; j < tokens; ++j) {
          added += keys[j][d] * exp2f(decay[last][d] - decay[j][d]) * update[j][lane];
        }
        const int cell = (first + d) * LANES + lane;
        state[cell] = state[cell] * exp2f(decay[last][d]) + added;
      }
      __syncthreads();
    }
  }

#pragma unroll 1
  for (int d = warp; d < K; d += WARPS) {
    if (column < V) final_state[((batch * H + head) * K + d) * V + column] = state[d * LANES + lane];
  }
}
