constexpr int LANES = 32;

// A warp for each source row. Several of them may have the same target, so the additions are atomic.
template <int WARPS>
__global__ void scatter_add(float* out, const int* indices, const float* rows, int N, int D,
                            long long row_stride, long long column_stride) {
  const int source = blockIdx.x * WARPS + threadIdx.x / LANES;
  if (source >= N) return;
  const long long target = indices[source];
  for (int d = threadIdx.x % LANES; d < D; d += LANES) {
    atomicAdd(&out[target * D + d], rows[source * row_stride + d * column_stride]);
  }
}
