// One block for each row; THREADS is a power of two. Autograd may hand over dy with any strides.
template <int THREADS>
__global__ void softmax_backward(const float* dy, long long row_stride, long long column_stride,
                                 const float* y, float* dx, int n) {
  __shared__ float partial[THREADS];
  const int tid = threadIdx.x;
  const int row = blockIdx.x;
  dy += row * row_stride;
  y += row * n;
  dx += row * n;

  float sum = 0.0f;
  for (int i = tid; i < n; i += THREADS) sum += dy[i * column_stride] * y[i];
  partial[tid] = sum;
  __syncthreads();
  for (int half = THREADS / 2; half > 0; half /= 2) {
    if (tid < half) partial[tid] += partial[tid + half];
    __syncthreads();
  }
  const float dot = partial[0];

  for (int i = tid; i < n; i += THREADS) dx[i] = y[i] * (dy[i * column_stride] - dot);
}
