constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// A warp for each row. Each lane keeps a sorted list of its own best K, and then the lists are merged.
template <int K, int WARPS>
__global__ void top_k(const float* scores, float* values, int* indices, int M, int N) {
  const int lane = threadIdx.x % LANES;
  const long long row = blockIdx.x * WARPS + threadIdx.x / LANES;
  if (row >= M) return;
  scores += row * N;

  float best[K];
  int where[K] = {};
  for (int k = 0; k < K; ++k) best[k] = -INFINITY;
#pragma unroll 1
  for (int i = lane; i < N; i += LANES) {
    float value = scores[i];
    int index = i;
    for (int k = 0; k < K; ++k) {
      if (value > best[k]) {  // take this place, and carry its holder on down the list
        const float displaced = best[k];
        const int displaced_index = where[k];
        best[k] = value;
        where[k] = index;
        value = displaced;
        index = displaced_index;
      }
    }
  }

#pragma unroll 1
  for (int rank = 0; rank < K; ++rank) {
    float value = best[0];
    int index = where[0];
    for (int step = LANES / 2; step > 0; step /= 2) {
      const float other = __shfl_xor_sync(ALL_LANES, value, step);
      const int other_index = __shfl_xor_sync(ALL_LANES, index, step);
      // Ties go by index, so that all lanes agree on the winner.
      if (other > value || (other == value && other_index < index)) {
        value = other;
        index = other_index;
      }
    }
    if (lane == 0) {
      values[row * K + rank] = value;
      indices[row * K + rank] = index;
    }
    if (index % LANES == lane) {  // the winner leaves its list
      for (int k = 0; k < K - 1; ++k) {
        best[k] = best[k + 1];
        where[k] = where[k + 1];
      }
    }
  }
}
