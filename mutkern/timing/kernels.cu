// These kernels wait on %globaltimer, so their cost does not depend on the GPU's clocks. Times are in ns.

constexpr long long LONGEST_WAIT = 200000000;  // also if a stamp is read before it is written

__device__ long long now() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) :: "memory");
  return time;
}

// Computes y = 2x + 1, and ends `cost` after its own start, or after the stamp `since`.
__global__ void work(const float* x, float* y, long long n, long long cost, const long long* since,
                     const bool* unless) {
  long long start = now();
  if (unless && *unless) return;
  if (threadIdx.x < n) y[threadIdx.x] = 2 * x[threadIdx.x] + 1;
  if (threadIdx.x != 0) return;
  long long end = min((since ? *since : start) + cost, start + LONGEST_WAIT);
  while (now() < end) {}
}

// Stamps the time, plus `step` picoseconds for each earlier launch that had this counter.
__global__ void stamp(long long* time, long long* counter, long long step) {
  *time = now() + (counter ? step * (*counter)++ / 1000 : 0);
}

// Times a chain of dependent loads that bypass L1. Stamps its start, plus `gain` times its length.
__global__ void chase(long long* time, const float* data, long long stride, long long loads, long long gain,
                      long long persists, long long* totals, long long zero) {
  long long policy, offset = 0;
  if (persists) asm volatile("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  else asm volatile("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  long long start = now();
  #pragma unroll 1
  for (int i = 0; i < loads; i++) {
    int bits;
    asm volatile("ld.global.cg.L2::cache_hint.b32 %0, [%1], %2;" : "=r"(bits) : "l"(data + offset), "l"(policy));
    offset += stride + (bits & zero);
  }
  if (offset < 0) return;  // so that the clock is read after the last load
  long long length = now() - start;
  *time = start + gain * length;
  if (totals) totals[0] += length, totals[1] += 1;
}

// Reads one word from each 32-byte sector.
__global__ void sweep(const int* data, long long n, int* sink, long long zero) {
  long long i = 8 * (blockIdx.x * (long long)blockDim.x + threadIdx.x);
  if (i < n && (__ldcg(data + i) & zero)) *sink = 1;
}

// Finds the longest time for which this kernel did not run, as when another process has its turn.
__global__ void watch(long long* longest, long long length) {
  long long start = now(), last = start, pause = 0;
  while (last - start < length) {
    long long time = now();
    pause = max(pause, time - last);
    last = time;
  }
  *longest = pause;
}
