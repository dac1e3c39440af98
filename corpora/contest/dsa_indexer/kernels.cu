// Scores every token of a paged fp8 cache, then finds each sequence's best by a radix select.

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int DIGIT_BITS = 8;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int LANE_BINS = BINS / LANES;
constexpr float REBIAS = 0x1p120f;  // the exponent bias is 127 in a float and 7 in e4m3

// Decodes the lowest byte. Moving its fields into place keeps subnormals right too.
__device__ float from_e4m3(unsigned bits) {
  return __uint_as_float(((bits & 0x80u) << 24) | ((bits & 0x7fu) << 20)) * REBIAS;
}

__device__ float4 load_four(const unsigned char* source) {
  const unsigned bits = *reinterpret_cast<const unsigned*>(source);
  return make_float4(from_e4m3(bits), from_e4m3(bits >> 8), from_e4m3(bits >> 16), from_e4m3(bits >> 24));
}

// A block scores 32 consecutive tokens of one sequence. A lane has one token, and the warps share the heads.
template <int WARPS>
__global__ void score_tokens(const unsigned char* q, const unsigned char* cache, const float* weights,
                             const int* seq_lens, const int* block_table, float* scores, int H, int D,
                             int page_size, int max_pages) {
  extern __shared__ float4 staged[];
  __shared__ float partial[WARPS][LANES];
  const int vectors = D / 4;
  const int pitch = vectors + 1;  // spreads the lanes' keys over the banks
  float4* queries = staged;
  float4* keys = staged + H * vectors;

  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int batch = blockIdx.y;
  const int length = seq_lens[batch];
  const int first = blockIdx.x * LANES;
  if (first >= length) return;

  // Lanes past the end repeat the last token.
  const int token = min(first + lane, length - 1);
  const int slot = token % page_size;
  const long long page = block_table[batch * max_pages + token / page_size];
  const unsigned char* bytes = cache + page * page_size * (D + 4);
  const float scale = reinterpret_cast<const float*>(bytes + page_size * D)[slot];
#pragma unroll 1
  for (int i = warp; i < vectors; i += WARPS) keys[lane * pitch + i] = load_four(bytes + slot * D + 4 * i);
#pragma unroll 1
  for (int i = threadIdx.x; i < H * vectors; i += WARPS * LANES) {
    queries[i] = load_four(q + batch * H * D + 4 * i);
  }
  __syncthreads();

  float score = 0.0f;
#pragma unroll 1
  for (int head = warp; head < H; head += WARPS) {
    float product = 0.0f;
#pragma unroll 1
    for (int i = 0; i < vectors; ++i) {
      const float4 query = queries[head * vectors + i];
      const float4 key = keys[lane * pitch + i];
      product += query.x * key.x + query.y * key.y + query.z * key.z + query.w * key.w;
    }
    score += weights[batch * H + head] * fmaxf(product * scale, 0.0f);
  }
  partial[warp][lane] = score;
  __syncthreads();

  if (warp == 0 && first + lane < length) {
    float total = 0.0f;
    for (int w = 0; w < WARPS; ++w) total += partial[w][lane];
    scores[batch * max_pages * page_size + token] = total;
  }
}

// An unsigned integer that sorts as the float does.
__device__ unsigned sort_key(float x) {
  const unsigned bits = __float_as_uint(x);
  return bits & 0x80000000u ? ~bits : bits | 0x80000000u;
}

__device__ int cache_index(const int* pages, int token, int page_size) {
  return pages[token / page_size] * page_size + token % page_size;
}

// One block for each sequence.
template <int THREADS>
__global__ void select_tokens(const float* scores, const int* seq_lens, const int* block_table, int* chosen,
                              int page_size, int max_pages, int topk) {
  __shared__ int histogram[BINS];
  __shared__ int found_digit, found_rank, above_count, tie_count;
  const int tid = threadIdx.x;
  const int batch = blockIdx.x;
  const int length = seq_lens[batch];
  const int* pages = block_table + batch * max_pages;
  scores += batch * max_pages * page_size;
  chosen += batch * topk;

  if (length <= topk) {
#pragma unroll 1
    for (int i = tid; i < topk; i += THREADS) chosen[i] = i < length ? cache_index(pages, i, page_size) : -1;
    return;
  }
  if (tid == 0) {
    above_count = 0;
    tie_count = 0;
  }

  // Finds the key of the last token to be chosen, a digit at a time. Among the keys that start with the
  // digits known so far, it is the rank-th largest.
  unsigned threshold = 0;
  unsigned known = 0;
  int rank = topk;
#pragma unroll 1
  for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    for (int bin = tid; bin < BINS; bin += THREADS) histogram[bin] = 0;
    __syncthreads();
#pragma unroll 1
    for (int i = tid; i < length; i += THREADS) {
      const unsigned key = sort_key(scores[i]);
      if ((key & known) == threshold) atomicAdd(&histogram[(key >> shift) % BINS], 1);
    }
    __syncthreads();

    if (tid < LANES) {
      const int top = BINS - 1 - tid * LANE_BINS;  // lane 0 has the highest bins
      int own = 0;
      for (int i = 0; i < LANE_BINS; ++i) own += histogram[top - i];
      int running = own;
      for (int step = 1; step < LANES; step *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, running, step);
        if (tid >= step) running += earlier;
      }
      int above = running - own;
#pragma unroll 1
      for (int i = 0; i < LANE_BINS; ++i) {
        const int count = histogram[top - i];
        if (above < rank && rank <= above + count) {
          found_digit = top - i;
          found_rank = rank - above;
        }
        above += count;
      }
    }
    __syncthreads();
    threshold |= static_cast<unsigned>(found_digit) << shift;
    known |= (BINS - 1u) << shift;
    rank = found_rank;
  }

  // Tokens that tie with the threshold compete for the last `rank` places.
#pragma unroll 1
  for (int i = tid; i < length; i += THREADS) {
    const unsigned key = sort_key(scores[i]);
    if (key > threshold) {
      chosen[atomicAdd(&above_count, 1)] = cache_index(pages, i, page_size);
    } else if (key == threshold) {
      const int place = atomicAdd(&tie_count, 1);
      if (place < rank) chosen[topk - rank + place] = cache_index(pages, i, page_size);
    }
  }
}
