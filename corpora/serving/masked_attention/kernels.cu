constexpr int D = 16;

// A block takes ROWS rows of one head, with a thread for each channel of each. `bias` and `lse` may be null.
template <int ROWS, int KEYS>
__global__ void masked_attention(const float* q, const float* k, const float* v, const int* limits,
                                 const float* bias, float* o, float* lse, int group, int M, int N) {
  __shared__ float keys[KEYS * D];
  __shared__ float values[KEYS * D];
  const int channel = threadIdx.x % D;
  const int first_row = blockIdx.x * ROWS;
  const int row = first_row + threadIdx.x / D;
  const int head = blockIdx.y;
  const int kv_base = head / group * N * D;
  const int limit = row < M ? limits[row] : 0;
  const float query = row < M ? q[(head * M + row) * D + channel] * 0.25f : 0.0f;

  float acc = 0.0f;
  float top = -INFINITY;
  float total = 0.0f;
  const int end = limits[min(first_row + ROWS, M) - 1];  // the limits never fall
  for (int start = 0; start < end; start += KEYS) {
    const int count = min(KEYS, end - start);
#pragma unroll 1
    for (int i = threadIdx.x; i < count * D; i += ROWS * D) {
      keys[i] = k[kv_base + start * D + i];
      values[i] = v[kv_base + start * D + i];
    }
    __syncthreads();
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      float score = query * keys[j * D + channel];
      for (int step = D / 2; step > 0; step /= 2) score += __shfl_xor_sync(0xffffffffu, score, step);
      if (start + j < limit) {
        if (bias != nullptr) score += bias[row * N + start + j];
        const float new_top = fmaxf(top, score);
        const float shift = new_top == -INFINITY ? 0.0f : new_top;
        const float rescale = expf(top - shift);
        const float weight = expf(score - shift);
        total = total * rescale + weight;
        acc = acc * rescale + weight * values[j * D + channel];
        top = new_top;
      }
    }
    __syncthreads();
  }

  if (row >= M) return;
  o[(head * M + row) * D + channel] = total > 0.0f ? acc / total : 0.0f;
  if (lse != nullptr && channel == 0) lse[head * M + row] = top + logf(total);
}
