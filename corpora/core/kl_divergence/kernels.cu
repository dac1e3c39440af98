#include <cuda_bf16.h>

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <int WARPS>
__device__ float block_max(float x, float* scratch) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x = fmaxf(x, __shfl_down_sync(ALL_LANES, x, offset));
  if (threadIdx.x % LANES == 0) scratch[threadIdx.x / LANES] = x;
  __syncthreads();
  float top = -INFINITY;
  for (int w = 0; w < WARPS; ++w) top = fmaxf(top, scratch[w]);
  return top;
}

template <int WARPS>
__device__ float block_sum(float x, float* scratch) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x += __shfl_down_sync(ALL_LANES, x, offset);
  if (threadIdx.x % LANES == 0) scratch[threadIdx.x / LANES] = x;
  __syncthreads();
  float total = 0.0f;
  for (int w = 0; w < WARPS; ++w) total += scratch[w];
  return total;
}

// One block for each row. The reductions alternate between two buffers, so each one's barrier also
// frees the other buffer.
template <int THREADS>
__global__ void kl_divergence(const __nv_bfloat16* student, const __nv_bfloat16* teacher,
                              const float* temperature, float* loss, float* dstudent, int n) {
  constexpr int WARPS = THREADS / LANES;
  __shared__ float scratch[2][WARPS];
  const int base = blockIdx.x * n;
  const float t = *temperature;
  const float inverse = 1.0f / t;

  float student_top = -INFINITY;
  float teacher_top = -INFINITY;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += THREADS) {
    student_top = fmaxf(student_top, __bfloat162float(student[base + i]));
    teacher_top = fmaxf(teacher_top, __bfloat162float(teacher[base + i]));
  }
  student_top = block_max<WARPS>(student_top, scratch[0]);
  teacher_top = block_max<WARPS>(teacher_top, scratch[1]);

  float student_total = 0.0f;
  float teacher_total = 0.0f;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += THREADS) {
    student_total += expf((__bfloat162float(student[base + i]) - student_top) * inverse);
    teacher_total += expf((__bfloat162float(teacher[base + i]) - teacher_top) * inverse);
  }
  const float student_log_total = logf(block_sum<WARPS>(student_total, scratch[0]));
  const float teacher_log_total = logf(block_sum<WARPS>(teacher_total, scratch[1]));

  float divergence = 0.0f;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += THREADS) {
    const float log_q = (__bfloat162float(student[base + i]) - student_top) * inverse - student_log_total;
    const float log_p = (__bfloat162float(teacher[base + i]) - teacher_top) * inverse - teacher_log_total;
    const float p = expf(log_p);
    divergence += p * (log_p - log_q);
    dstudent[base + i] = t * (expf(log_q) - p);
  }
  divergence = block_sum<WARPS>(divergence, scratch[0]);
  if (threadIdx.x == 0) loss[blockIdx.x] = t * t * divergence;
}
