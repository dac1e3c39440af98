#include <cuda_bf16.h>

constexpr int MAX_D = 128;

// A block for each token, whose heads share one row of each table. A head has two halves of D channels,
// and a thread rotates two adjacent channels of each half at a time.
__global__ void rope(const __nv_bfloat162* x, const float* cos_table, const float* sin_table,
                     const int* positions, __nv_bfloat162* y, int T, int H, int D, int P) {
  __shared__ float cosines[MAX_D], sines[MAX_D];
  const int batch = blockIdx.y;
  const long long token = batch * T + blockIdx.x;
  const int table_row = batch * P + positions[token];
  for (int d = threadIdx.x; d < D; d += blockDim.x) {
    cosines[d] = cos_table[table_row * D + d];
    sines[d] = sin_table[table_row * D + d];
  }
  __syncthreads();

  const int pairs = D / 2;
  for (int i = threadIdx.x; i < H * pairs; i += blockDim.x) {
    const int head = i / pairs;
    const int pair = i % pairs;
    const long long cell = (token * H + head) * 2 * pairs + pair;
    const float2 first = __bfloat1622float2(x[cell]);
    const float2 second = __bfloat1622float2(x[cell + pairs]);
    const float2 c = make_float2(cosines[2 * pair], cosines[2 * pair + 1]);
    const float2 s = make_float2(sines[2 * pair], sines[2 * pair + 1]);
    y[cell] = __floats2bfloat162_rn(first.x * c.x - second.x * s.x, first.y * c.y - second.y * s.y);
    y[cell + pairs] = __floats2bfloat162_rn(second.x * c.x + first.x * s.x, second.y * c.y + first.y * s.y);
  }
}
