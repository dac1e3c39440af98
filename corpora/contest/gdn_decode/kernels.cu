// One step of Gated DeltaNet. The rows of a state are independent, and ROW_LANES lanes share each one.
// A row is read twice, the second time from the cache.

constexpr int MAX_K = 256;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

__device__ float dot(float4 x, float4 y) { return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w; }

template <int ROW_LANES>
__device__ float row_sum(float x) {
  for (int step = ROW_LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <int THREADS, int ROW_LANES>
__global__ void gdn_decode(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v,
                           const float* state, const float* A_log, const __nv_bfloat16* a,
                           const float* dt_bias, const __nv_bfloat16* b, __nv_bfloat16* output,
                           float* new_state, int H, int group, int K, int V, float scale) {
  __shared__ __align__(16) float query[MAX_K];
  __shared__ __align__(16) float key[MAX_K];
  const int head = blockIdx.y;
  const int batch = blockIdx.z;
  const int key_head = batch * H + head / group;
  const int value_head = batch * H * group + head;

  for (int d = threadIdx.x; d < K; d += THREADS) {
    query[d] = __bfloat162float(q[key_head * K + d]);
    key[d] = __bfloat162float(k[key_head * K + d]);
  }
  const float rate = expf(A_log[head]) * softplus(__bfloat162float(a[value_head]) + dt_bias[head]);
  const float decay = expf(-rate);
  const float beta = 1.0f / (1.0f + expf(-__bfloat162float(b[value_head])));
  __syncthreads();

  // Lanes past the last row stay for the shuffles.
  const int row = blockIdx.x * (THREADS / ROW_LANES) + threadIdx.x / ROW_LANES;
  const int part = threadIdx.x % ROW_LANES;
  const int vectors = row < V ? K / 4 : 0;
  const int cell = value_head * V + row;
  const float4* old_row = reinterpret_cast<const float4*>(state + cell * K);
  float4* new_row = reinterpret_cast<float4*>(new_state + cell * K);
  const float4* query4 = reinterpret_cast<const float4*>(query);
  const float4* key4 = reinterpret_cast<const float4*>(key);

  float recalled = 0.0f;
#pragma unroll 1
  for (int i = part; i < vectors; i += ROW_LANES) recalled += dot(old_row[i], key4[i]);
  recalled = row_sum<ROW_LANES>(recalled);
  const float value = row < V ? __bfloat162float(v[cell]) : 0.0f;
  const float update = beta * (value - decay * recalled);

  float answer = 0.0f;
#pragma unroll 1
  for (int i = part; i < vectors; i += ROW_LANES) {
    const float4 direction = key4[i];
    float4 s = old_row[i];
    s.x = decay * s.x + update * direction.x;
    s.y = decay * s.y + update * direction.y;
    s.z = decay * s.z + update * direction.z;
    s.w = decay * s.w + update * direction.w;
    new_row[i] = s;
    answer += dot(s, query4[i]);
  }
  answer = row_sum<ROW_LANES>(answer);
  if (row < V && part == 0) output[cell] = __float2bfloat16(answer * scale);
}
