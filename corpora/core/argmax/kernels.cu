constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// Leaves the warp's best value and its index in lane 0.
__device__ void warp_argmax(float& best, int& index) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) {
    const float other = __shfl_down_sync(ALL_LANES, best, offset);
    const int other_index = __shfl_down_sync(ALL_LANES, index, offset);
    if (other > best) {
      best = other;
      index = other_index;
    }
  }
}

// One block for each row.
template <int THREADS>
__global__ void argmax(const __half* x, long long row_stride, long long column_stride, __half* values,
                       long long* indices, int n) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float warp_best[WARPS];
  __shared__ int warp_index[WARPS];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int row = blockIdx.x;
  x += row * row_stride;

  float best = -INFINITY;
  int index = -1;
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float value = __half2float(x[i * column_stride]);
    if (value > best) {
      best = value;
      index = i;
    }
  }
  warp_argmax(best, index);
  if (lane == 0) {
    warp_best[warp] = best;
    warp_index[warp] = index;
  }
  __syncthreads();

  if (warp == 0) {
    best = lane < WARPS ? warp_best[lane] : -INFINITY;
    index = lane < WARPS ? warp_index[lane] : -1;
    warp_argmax(best, index);
    if (lane == 0) {
      values[row] = __float2half(best);
      indices[row] = index;
    }
  }
}
