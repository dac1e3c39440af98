// DeepSeek-V3 routing. A warp routes one token, and four lanes share each group of experts.

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int GROUPS = 8;
constexpr int KEPT_GROUPS = 4;
constexpr int TOP_K = 8;
constexpr int MAX_GROUP_SIZE = 32;
constexpr int GROUP_LANES = LANES / GROUPS;
constexpr int SLOTS = MAX_GROUP_SIZE / GROUP_LANES;  // experts in each lane

__device__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// A token's choices are numbered token * TOP_K + rank. Each one that falls on a local expert gets its
// weight in `shares`, and joins that expert's row of `queues`, whose length is in `counts`.
template <int WARPS>
__global__ void route(const float* logits, const __nv_bfloat16* bias, int* counts, int* queues, float* shares,
                      int T, int group_size, int first_local, int locals, float factor, float eps) {
  const int lane = threadIdx.x % LANES;
  const int token = blockIdx.x * WARPS + threadIdx.x / LANES;
  if (token >= T) return;
  logits += token * GROUPS * group_size;
  const int group = lane / GROUP_LANES;
  const int part = lane % GROUP_LANES;
  const int first_expert = group * group_size + part;

  // A group scores the sum of its two best experts.
  float biased[SLOTS];
  float best = -INFINITY;
  float second = -INFINITY;
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int expert = first_expert + slot * GROUP_LANES;
    const bool exists = part + slot * GROUP_LANES < group_size;
    biased[slot] = exists ? sigmoid(logits[expert]) + __bfloat162float(bias[expert]) : -INFINITY;
    second = fmaxf(second, fminf(best, biased[slot]));
    best = fmaxf(best, biased[slot]);
  }
  for (int step = GROUP_LANES / 2; step > 0; step /= 2) {
    const float other_best = __shfl_xor_sync(ALL_LANES, best, step);
    const float other_second = __shfl_xor_sync(ALL_LANES, second, step);
    second = fmaxf(fmaxf(second, other_second), fminf(best, other_best));
    best = fmaxf(best, other_best);
  }
  const float group_score = best + second;
  int groups_ahead = 0;
  for (int other = 0; other < GROUPS; ++other) {
    const float score = __shfl_sync(ALL_LANES, group_score, other * GROUP_LANES);
    if (score > group_score || (score == group_score && other < group)) ++groups_ahead;
  }

  // Each round takes the best expert that is left, and lane `rank` remembers it.
  int chosen = 0;
#pragma unroll 1
  for (int rank = 0; rank < TOP_K; ++rank) {
    float top = -INFINITY;
    int winner = 0;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      if (groups_ahead < KEPT_GROUPS && biased[slot] > top) {
        top = biased[slot];
        winner = first_expert + slot * GROUP_LANES;
      }
    }
    for (int step = LANES / 2; step > 0; step /= 2) {
      const float other_top = __shfl_xor_sync(ALL_LANES, top, step);
      const int other_winner = __shfl_xor_sync(ALL_LANES, winner, step);
      if (other_top > top || (other_top == top && other_winner < winner)) {
        top = other_top;
        winner = other_winner;
      }
    }
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      if (first_expert + slot * GROUP_LANES == winner) biased[slot] = -INFINITY;
    }
    if (lane == rank) chosen = winner;
  }

  // The bias steers the choice but not the weights, which are normalised over remote experts too.
  const float score = sigmoid(logits[chosen]);
  float total = score;
  for (int step = TOP_K / 2; step > 0; step /= 2) total += __shfl_xor_sync(ALL_LANES, total, step);
  const int local = chosen - first_local;
  if (lane < TOP_K && local >= 0 && local < locals) {
    const int choice = token * TOP_K + lane;
    shares[choice] = factor * score / (total + eps);
    queues[local * T + atomicAdd(&counts[local], 1)] = choice;
  }
}
