// The ways in which real programs launch kernels. Each kernel has one constant that its check depends on.
#include <cooperative_groups.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) if (!(condition)) return printf("line %d failed\n", __LINE__), 1

__device__ float gain = 3.0f;
__device__ float last;
__global__ void set_last(const float* x) { last = gain * x[0] + 0.5f; }
__global__ void get_last(float* y) { y[0] = last + 0.5f; }

struct Rows { const float** in; float* out; };
namespace {
__global__ void through_table(Rows rows) { rows.out[threadIdx.x] = rows.in[threadIdx.x][1] + 0.5f; }
}

struct Shifted {
  float value;
  __device__ float by_method() const { return value + 0.5f; }
  __device__ float operator()() const { return value + 0.5f; }
};
__device__ float by_template_argument(float x) { return x + 0.5f; }
template <typename T> __device__ T on_two_paths(T x) { return x + 0.5f; }
#define HIDDEN(x) on_two_paths(x)
template <float (*F)(float), int N, typename = void>
__global__ void helpers(const float* x, float* y) {
  y[0] = Shifted{x[0]}.by_method(), y[1] = Shifted{x[0]}(), y[2] = F(x[N]);
  y[3] = on_two_paths(x[0]), y[4] = HIDDEN(x[1]);
}

extern "C" __global__ void cooperative(float* y) {
  y[1 + blockIdx.x] = blockIdx.x + 0.5f;
  cooperative_groups::this_grid().sync();
  if (blockIdx.x == 0) y[0] = y[1] + y[2];
}

__global__ void large_shared(float* y, int n) {
  extern __shared__ float staged[];
  for (int i = 0; i < n; i++) staged[16000 + i] = i + 0.5f;
  y[0] = staged[16000 + n - 1];
}

#if 0
__global__ void get_last(float* y) { y[0] = last + 0.5f; }
#endif
__host__ __device__ float on_both(float x) { return x + 0.5f; }
__global__ void never_launched(float* y) { y[0] = on_both(y[0]) + 0.5f; }

int main(int count, char** words) {
  float host[5] = {1, 2}, *x, *y;
  const float** table;
  CHECK(!cudaMalloc(&x, 8) && !cudaMalloc(&table, 16) && !cudaMallocManaged(&y, 32));
  CHECK(!cudaMemcpy(x, host, 8, cudaMemcpyHostToDevice));
  if (count > 1) helpers<by_template_argument, 0><<<1, 1>>>(x, y), never_launched<<<1, 1>>>(y);

  set_last<<<1, 1>>>(x);
  get_last<<<1, 1>>>(y);
  CHECK(!cudaMemcpyFromSymbol(host, last, 4) && host[0] == 3.5f && !cudaDeviceSynchronize() && y[0] == 4);

  const float* rows[] = {x, x};
  CHECK(!cudaMemcpy(table, rows, 16, cudaMemcpyHostToDevice));
  through_table<<<1, 2>>>({table, y});
  CHECK(!cudaDeviceSynchronize() && y[1] == 2.5f);

  helpers<by_template_argument, 1><<<1, 1>>>(x, y);
  CHECK(!cudaDeviceSynchronize() && y[0] == 1.5f && y[1] == 1.5f && y[2] == 2.5f && y[4] == 2.5f);

  void* arguments[] = {&y};
  CHECK(!cudaLaunchCooperativeKernel((void*)cooperative, 2, 1, arguments));
  CHECK(!cudaDeviceSynchronize() && y[0] == 2);

  large_shared<<<1, 1, 65536>>>(y, 3);
  CHECK(cudaGetLastError() && !cudaGetLastError());
  CHECK(!cudaFuncSetAttribute(large_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
  large_shared<<<1, 1, 65536>>>(y, 3);
  CHECK(!cudaDeviceSynchronize() && y[0] == 2.5f);

  cudaDeviceProp properties;
  CHECK(!cudaGetDeviceProperties(&properties, 0) && properties.major >= 8 && properties.warpSize == 32);
}
