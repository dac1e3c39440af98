// One block for each row.
template <int THREADS>
__global__ void softmax(const float* x, float* y, int n) {
  __shared__ float partial[THREADS];
  const int tid = threadIdx.x;
  x += blockIdx.x * n;
  y += blockIdx.x * n;

  float top = -3.0e38f;
  for (int i = tid; i < n; i += THREADS) top = fmaxf(top, x[i]);
  partial[tid] = top;
  __syncthreads();
  for (int i = 0; i < THREADS; ++i) top = fmaxf(top, partial[i]);
  __syncthreads();

  float own = 0.0f;
  for (int i = tid; i < n; i += THREADS) own += expf(x[i] - top);
  partial[tid] = own;
  __syncthreads();
  float total = 0.0f;
  for (int i = 0; i < THREADS; ++i) total += partial[i];

  for (int i = tid; i < n; i += THREADS) y[i] = expf(x[i] - top) / total;
}
