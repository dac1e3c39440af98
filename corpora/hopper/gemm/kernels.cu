#include <cuda.h>
#include <cuda_fp16.h>

constexpr int TILE_M = 128, TILE_N = 64, TILE_K = 64;
constexpr int CLUSTER = 2, CONSUMERS = 2;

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

__device__ __forceinline__ void mbarrier_arrive_cluster(uint64_t* barrier, int rank) {
  asm volatile(
      "{\n.reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote];\n}" ::"r"(shared_address(barrier)), "r"(rank)
      : "memory");
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void tma_load(__half* tile, const CUtensorMap* map, uint64_t* barrier, int column, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
      ::"r"(shared_address(tile)), "l"(map), "r"(shared_address(barrier)), "r"(column), "r"(row)
      : "memory");
}

__device__ __forceinline__ void tma_load_multicast(__half* tile, const CUtensorMap* map, uint64_t* barrier, int column,
                                                   int row, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4}], [%2], %5;"
      ::"r"(shared_address(tile)), "l"(map), "r"(shared_address(barrier)), "r"(column), "r"(row), "h"(blocks)
      : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap* map, const __half* tile, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(map), "r"(shared_address(tile)), "r"(column), "r"(row)
               : "memory");
}

// One warpgroup loads tiles, and two multiply 64 rows each. The two blocks of a cluster lie side by side in c, so
// each loads half of their tile of a, for both.
template <int STAGES>
__global__ void __launch_bounds__(384, 1)
    gemm(const __grid_constant__ CUtensorMap a_map, const __grid_constant__ CUtensorMap b_map,
         const __grid_constant__ CUtensorMap c_map, const float* bias, int N, int K) {
  extern __shared__ unsigned char dynamic[];
  __shared__ uint64_t full[STAGES], empty[STAGES];
  __half* a_tiles = reinterpret_cast<__half*>(dynamic + (-shared_address(dynamic) & 1023));
  __half* b_tiles = a_tiles + STAGES * TILE_M * TILE_K;
  __half* c_tile = b_tiles + STAGES * TILE_N * TILE_K;

  int warpgroup = threadIdx.x / 128, thread = threadIdx.x % 128;
  int rank = blockIdx.x % CLUSTER;
  int first_row = blockIdx.y * TILE_M, first_column = blockIdx.x * TILE_N;
  int steps = (K + TILE_K - 1) / TILE_K;

  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(&full[stage], 1);
      mbarrier_init(&empty[stage], CLUSTER * CONSUMERS * 4);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  cluster_sync();
  asm volatile("griddepcontrol.wait;" ::: "memory");

  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (thread == 0) {
      int stage = 0, phase = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        mbarrier_wait(&empty[stage], phase ^ 1);
        mbarrier_arrive_expect_tx(&full[stage], (TILE_M + TILE_N) * TILE_K * sizeof(__half));
        int half = rank * (TILE_M / CLUSTER);
        tma_load_multicast(a_tiles + (stage * TILE_M + half) * TILE_K, &a_map, &full[stage], step * TILE_K,
                           first_row + half, (1 << CLUSTER) - 1);
        tma_load(b_tiles + stage * TILE_N * TILE_K, &b_map, &full[stage], step * TILE_K, first_column);
        if (++stage == STAGES) {
          stage = 0;
          phase ^= 1;
        }
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    int consumer = warpgroup - 1, warp = thread / 32, lane = thread % 32;
    float acc[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) acc[i] = 0.0f;
    pin(acc);

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      int stage = step % STAGES;
      mbarrier_wait(&full[stage], (step / STAGES) & 1);
      const __half* a_tile = a_tiles + (stage * TILE_M + consumer * 64) * TILE_K;
      const __half* b_tile = b_tiles + stage * TILE_N * TILE_K;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 16) {
        wgmma_m64n64k16(acc, matrix_descriptor(a_tile + k), matrix_descriptor(b_tile + k));
      }
      wgmma_commit();
      // This step's products stay in flight. Those of the last step are done, so its stage is free.
      wgmma_wait<1>();
      if (step > 0 && lane < CLUSTER) {
        mbarrier_arrive_cluster(&empty[(step - 1) % STAGES], lane);
      }
    }
    wgmma_wait<0>();
    pin(acc);
    asm volatile("griddepcontrol.launch_dependents;");

    __half* staged = c_tile + consumer * 64 * TILE_N;
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      int row = warp * 16 + lane / 4 + (i / 2 % 2) * 8;
      int column = (i / 4) * 8 + (lane % 4) * 2;
      float left = acc[i], right = acc[i + 1];
      if (first_column + column < N) {
        left += bias[first_column + column];
        right += bias[first_column + column + 1];
      }
      int swizzled = column ^ ((row % 8) * 8);
      *reinterpret_cast<__half2*>(staged + row * TILE_N + swizzled) = __floats2half2_rn(left, right);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("bar.sync %0, 128;" ::"r"(consumer + 1) : "memory");
    if (thread == 0) {
      tma_store(&c_map, staged, first_column, first_row + consumer * 64);
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
  }
  // The other block may still arrive at this one's barriers.
  cluster_sync();
}
