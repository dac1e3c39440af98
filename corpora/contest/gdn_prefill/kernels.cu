// Gated DeltaNet token by token. A block keeps ROWS rows of one state in registers, ROW_LANES lanes to a
// row. Tokens pass through shared memory a chunk at a time, so the serial loop never waits for global memory.

constexpr int MAX_K = 128;
constexpr int ROW_LANES = 8;
constexpr int SLOTS = MAX_K / (4 * ROW_LANES);  // float4s of the state in each lane
constexpr unsigned ALL_LANES = 0xffffffffu;

struct Strides { long long token, head, channel; };

__device__ float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

__device__ float dot(float4 x, float4 y) { return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w; }

__device__ float row_sum(float x) {
  for (int step = ROW_LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// A bfloat16 is the upper half of a float.
__device__ float4 load_four(const __nv_bfloat16* source) {
  const uint2 bits = *reinterpret_cast<const uint2*>(source);
  return make_float4(__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000u),
                     __uint_as_float(bits.y << 16), __uint_as_float(bits.y & 0xffff0000u));
}

template <int CHUNK, int ROWS>
__global__ void gdn_prefill(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v,
                            Strides v_stride, const float* state, const float* A_log, const __nv_bfloat16* a,
                            const float* dt_bias, const __nv_bfloat16* b, const long long* cu_seqlens,
                            __nv_bfloat16* output, float* new_state, int H, int HV, int K, int V,
                            float scale) {
  constexpr int THREADS = ROWS * ROW_LANES;
  __shared__ float4 queries[CHUNK][MAX_K / 4], keys[CHUNK][MAX_K / 4];
  __shared__ float values[CHUNK][ROWS], decays[CHUNK], betas[CHUNK];

  const int head = blockIdx.y;
  const int sequence = blockIdx.z;
  const int key_head = head / (HV / H);
  const int local_row = threadIdx.x / ROW_LANES;
  const int part = threadIdx.x % ROW_LANES;
  const int row = blockIdx.x * ROWS + local_row;
  const int vectors = K / 4;
  const long long begin = cu_seqlens[sequence];
  const long long end = cu_seqlens[sequence + 1];
  const int state_row = ((sequence * HV + head) * V + row) * K;
  const float rate = expf(A_log[head]);
  const float bias = dt_bias[head];

  // An empty sequence leaves zeros, whatever state it came with.
  float4 s[SLOTS];
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int i = slot * ROW_LANES + part;
    s[slot] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    if (begin < end && row < V && i < vectors) {
      s[slot] = reinterpret_cast<const float4*>(state + state_row)[i];
    }
  }

  for (long long start = begin; start < end; start += CHUNK) {
    const int tokens = min(CHUNK, static_cast<int>(end - start));
#pragma unroll 1
    for (int item = threadIdx.x; item < tokens * vectors; item += THREADS) {
      const int t = item / vectors;
      const int i = item % vectors;
      const long long offset = ((start + t) * H + key_head) * K + 4 * i;
      queries[t][i] = load_four(q + offset);
      keys[t][i] = load_four(k + offset);
    }
#pragma unroll 1
    for (int t = part; t < tokens; t += ROW_LANES) {
      const long long offset = (start + t) * v_stride.token + head * v_stride.head + row * v_stride.channel;
      values[t][local_row] = row < V ? __bfloat162float(v[offset]) : 0.0f;
    }
    if (threadIdx.x < tokens) {
      const long long gate = (start + threadIdx.x) * HV + head;
      decays[threadIdx.x] = expf(-rate * softplus(__bfloat162float(a[gate]) + bias));
      betas[threadIdx.x] = 1.0f / (1.0f + expf(-__bfloat162float(b[gate])));
    }
    __syncthreads();

#pragma unroll 1
    for (int t = 0; t < tokens; ++t) {
      const float decay = decays[t];
      float recalled = 0.0f;
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) {
        const int i = slot * ROW_LANES + part;
        if (i < vectors) recalled += dot(s[slot], keys[t][i]);
      }
      const float update = betas[t] * (values[t][local_row] - decay * row_sum(recalled));

      float answer = 0.0f;
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) {
        const int i = slot * ROW_LANES + part;
        if (i < vectors) {
          const float4 key = keys[t][i];
          s[slot].x = decay * s[slot].x + update * key.x;
          s[slot].y = decay * s[slot].y + update * key.y;
          s[slot].z = decay * s[slot].z + update * key.z;
          s[slot].w = decay * s[slot].w + update * key.w;
          answer += dot(s[slot], queries[t][i]);
        }
      }
      answer = row_sum(answer);
      if (row < V && part == 0) {
        output[((start + t) * HV + head) * V + row] = __float2bfloat16(answer * scale);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int i = slot * ROW_LANES + part;
    if (row < V && i < vectors) reinterpret_cast<float4*>(new_state + state_row)[i] = s[slot];
  }
}
