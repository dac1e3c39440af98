#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int PAGE = 8;

// A block for each head of each token. `k_scale` may be null.
template <typename T>
__global__ void kv_cache_update(const T* k, const T* v, T* k_cache, T* v_cache, const long long* slots,
                                const float* k_scale, int heads, int width) {
  const int token = blockIdx.x;
  const int head = blockIdx.y;
  const long long slot = slots[token];
  if (slot < 0) return;
  const int source = (token * heads + head) * width;
  const int target = ((slot / PAGE * heads + head) * PAGE + slot % PAGE) * width;
  const float scale = k_scale != nullptr ? k_scale[head] : 1.0f;
  for (int d = threadIdx.x; d < width; d += blockDim.x) {
    const float key = float(k[source + d]) * scale;
    k_cache[target + d] = T(key);
    v_cache[target + d] = v[source + d];
  }
}
