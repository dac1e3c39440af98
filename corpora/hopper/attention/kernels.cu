#include <cuda.h>
#include <cuda_fp16.h>

constexpr int QUERIES = 128, KEYS = 64, D = 64;
constexpr int CONSUMER_WARPS = 8;

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ void mbarrier_init(uint64_t* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count));
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void mbarrier_wait(uint64_t* barrier, int phase) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(shared_address(barrier)), "r"(phase)
      : "memory");
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Describes a tile whose rows have 128 bytes, and are swizzled in groups of eight.
__device__ __forceinline__ uint64_t matrix_descriptor(const __half* tile) {
  uint64_t start = (shared_address(tile) & 0x3FFFF) >> 4;
  uint64_t group_stride = 1024 >> 4;
  return start | (group_stride << 32) | (1ull << 62);
}

#define EIGHT(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

// d += a b', for a of 64 x 16 and b of 64 x 16.
__device__ __forceinline__ void wgmma_m64n64k16(float (&d)[32], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
      "%23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, 1, 1, 1, 0, 0;"
      : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)
      : "l"(a), "l"(b));
}

// Keeps the compiler from moving a use of the accumulators across a wait.
__device__ __forceinline__ void pin(float (&d)[32]) {
  asm volatile("" : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)::"memory");
}

// d += a b, for a of 64 x 16 in registers and b of 16 x 64.
__device__ __forceinline__ void wgmma_m64n64k16_rs(float (&d)[32], const unsigned* a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
      "%23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
      : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ __forceinline__ void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ __forceinline__ void tma_load(__half* tile, const CUtensorMap* map, uint64_t* barrier, int token, int head) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %3, %4}], [%2];"
      ::"r"(shared_address(tile)), "l"(map), "r"(shared_address(barrier)), "r"(token), "r"(head)
      : "memory");
}

// One warpgroup loads tiles, and two attend with 64 queries each. Keys and values have a pipeline each, so a tile of
// keys is replaced while its values are still in use. A thread holds parts of two rows, which lie eight apart.
template <int STAGES>
__global__ void __launch_bounds__(384, 1)
    attention(const __grid_constant__ CUtensorMap q_map, const __grid_constant__ CUtensorMap k_map,
              const __grid_constant__ CUtensorMap v_map, __half* o, float* lse, int group, int T, float scale) {
  extern __shared__ unsigned char dynamic[];
  __shared__ uint64_t q_full, k_full[STAGES], k_empty[STAGES], v_full[STAGES], v_empty[STAGES];
  __half* q_tile = reinterpret_cast<__half*>(dynamic + (-shared_address(dynamic) & 1023));
  __half* k_tiles = q_tile + QUERIES * D;
  __half* v_tiles = k_tiles + STAGES * KEYS * D;

  int warpgroup = threadIdx.x / 128, thread = threadIdx.x % 128;
  int head = blockIdx.y, first_row = blockIdx.x * QUERIES;
  int steps = (min(first_row + QUERIES, T) + KEYS - 1) / KEYS;

  if (threadIdx.x == 0) {
    mbarrier_init(&q_full, 1);
    for (int stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(&k_full[stage], 1);
      mbarrier_init(&v_full[stage], 1);
      mbarrier_init(&k_empty[stage], CONSUMER_WARPS);
      mbarrier_init(&v_empty[stage], CONSUMER_WARPS);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (thread == 0) {
      int kv_head = head / group;
      mbarrier_arrive_expect_tx(&q_full, QUERIES * D * sizeof(__half));
      tma_load(q_tile, &q_map, &q_full, first_row, head);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        int stage = step % STAGES, phase = (step / STAGES) & 1;
        mbarrier_wait(&k_empty[stage], phase ^ 1);
        mbarrier_arrive_expect_tx(&k_full[stage], KEYS * D * sizeof(__half));
        tma_load(k_tiles + stage * KEYS * D, &k_map, &k_full[stage], step * KEYS, kv_head);
        mbarrier_wait(&v_empty[stage], phase ^ 1);
        mbarrier_arrive_expect_tx(&v_full[stage], KEYS * D * sizeof(__half));
        tma_load(v_tiles + stage * KEYS * D, &v_map, &v_full[stage], step * KEYS, kv_head);
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    int consumer = warpgroup - 1, warp = thread / 32, lane = thread % 32;
    int upper_row = first_row + consumer * 64 + warp * 16 + lane / 4;
    const __half* queries = q_tile + consumer * 64 * D;
    float acc[32], top[2] = {-INFINITY, -INFINITY}, total[2] = {0.0f, 0.0f};
#pragma unroll
    for (int i = 0; i < 32; ++i) acc[i] = 0.0f;

    mbarrier_wait(&q_full, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      int stage = step % STAGES, phase = (step / STAGES) & 1;
      const __half* keys = k_tiles + stage * KEYS * D;
      const __half* values = v_tiles + stage * KEYS * D;
      float scores[32];
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = 0.0f;
      pin(scores);

      mbarrier_wait(&k_full[stage], phase);
      wgmma_fence();
#pragma unroll
      for (int d = 0; d < D; d += 16) {
        wgmma_m64n64k16(scores, matrix_descriptor(queries + d), matrix_descriptor(keys + d));
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(scores);
      if (lane == 0) {
        mbarrier_arrive(&k_empty[stage]);
      }

      // Every row sees key 0, so the maximum is finite from the first tile on.
      float new_top[2] = {top[0], top[1]}, rescale[2];
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        int half = i / 2 % 2;
        int token = step * KEYS + (i / 4) * 8 + (lane % 4) * 2 + i % 2;
        scores[i] = token <= upper_row + half * 8 ? scores[i] * scale : -INFINITY;
        new_top[half] = fmaxf(new_top[half], scores[i]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        new_top[half] = fmaxf(new_top[half], __shfl_xor_sync(0xffffffff, new_top[half], 1));
        new_top[half] = fmaxf(new_top[half], __shfl_xor_sync(0xffffffff, new_top[half], 2));
        rescale[half] = exp2f(top[half] - new_top[half]);
        total[half] *= rescale[half];
        top[half] = new_top[half];
      }
      unsigned weights[16];
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        int half = i / 2 % 2;
        float left = exp2f(scores[i] - top[half]), right = exp2f(scores[i + 1] - top[half]);
        total[half] += left + right;
        __half2 pair = __floats2half2_rn(left, right);
        weights[i / 2] = *reinterpret_cast<unsigned*>(&pair);
        acc[i] *= rescale[half];
        acc[i + 1] *= rescale[half];
      }
      pin(acc);

      mbarrier_wait(&v_full[stage], phase);
      wgmma_fence();
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        wgmma_m64n64k16_rs(acc, weights + key / 4, matrix_descriptor(values + key * D));
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(acc);
      if (lane == 0) {
        mbarrier_arrive(&v_empty[stage]);
      }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total[half] += __shfl_xor_sync(0xffffffff, total[half], 1);
      total[half] += __shfl_xor_sync(0xffffffff, total[half], 2);
      int row = upper_row + half * 8;
      long long cell = (long long)head * T + row;
      if (row < T) {
        float inverse = 1.0f / total[half];
#pragma unroll
        for (int j = 0; j < D / 8; ++j) {
          int i = j * 4 + half * 2;
          __half2 pair = __floats2half2_rn(acc[i] * inverse, acc[i + 1] * inverse);
          *reinterpret_cast<__half2*>(o + cell * D + j * 8 + (lane % 4) * 2) = pair;
        }
        if (lane % 4 == 0) {
          lse[cell] = (top[half] + log2f(total[half])) * 0.69314718f;
        }
      }
    }
  }
}
