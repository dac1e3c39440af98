#include <cuda_bf16.h>

constexpr int LANES = 32;
constexpr float FP8_MAX = 448.0f;

struct alignas(2) Fp8Pair { unsigned short bits; };

__device__ Fp8Pair to_e4m3(float low, float high) {
  Fp8Pair pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair.bits) : "f"(high), "f"(low));
  return pair;
}

// A warp for each group of 64, and two adjacent values for each lane.
template <int WARPS>
__global__ void quantise_fp8(const __nv_bfloat162* x, Fp8Pair* q, float* scales, int groups, float eps) {
  const int lane = threadIdx.x % LANES;
  const long long group = blockIdx.x * WARPS + threadIdx.x / LANES;
  if (group >= groups) return;

  const float2 values = __bfloat1622float2(x[group * LANES + lane]);
  const float own = fmaxf(fabsf(values.x), fabsf(values.y));
  // Floats that are not negative have the same order as their bits.
  const float absmax = __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(own)));
  const float scale = fmaxf(absmax, eps) / FP8_MAX;
  if (lane == 0) scales[group] = scale;

  const float low = fminf(fmaxf(values.x / scale, -FP8_MAX), FP8_MAX);
  const float high = fminf(fmaxf(values.y / scale, -FP8_MAX), FP8_MAX);
  q[group * LANES + lane] = to_e4m3(low, high);
}
