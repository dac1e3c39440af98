constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// Both kernels have one warp for each expert.
__global__ void count_routes(const int* experts, const int* capacity, int* counts, int routes) {
  const int expert = blockIdx.x;
  int count = 0;
  for (int i = threadIdx.x; i < routes; i += LANES) count += experts[i] == expert;
  for (int step = LANES / 2; step > 0; step /= 2) count += __shfl_xor_sync(ALL_LANES, count, step);
  if (threadIdx.x == 0) counts[expert] = min(count, capacity[expert]);
}

__global__ void place_routes(const int* experts, const float* weights, const int* counts, int* starts,
                             int* order, float* load, int routes, bool mean) {
  const int expert = blockIdx.x;
  const int lane = threadIdx.x;
  const int count = counts[expert];
  int first = 0;
  for (int e = 0; e < expert; ++e) first += counts[e];

  int seen = 0;
  float sum = 0.0f;
  for (int start = 0; start < routes; start += LANES) {
    const int route = start + lane;
    const bool is_own = route < routes && experts[route] == expert;
    const unsigned owners = __ballot_sync(ALL_LANES, is_own);
    const int rank = seen + __popc(owners & ((1u << lane) - 1));
    if (is_own && rank < count) {
      order[first + rank] = route;
      sum += weights[route];
    }
    seen += __popc(owners);
  }
  for (int step = LANES / 2; step > 0; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  if (lane == 0) {
    starts[expert + 1] = first + count;
    load[expert] = mean ? sum / count : sum;
  }
}
