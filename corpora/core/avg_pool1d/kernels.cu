// A thread for each output. Its window is cut to the row, so padding is neither added nor counted.
__global__ void avg_pool1d(const float* x, float* y, int C, int L, int out_length, int window, int step,
                           int pad, long long batch_stride, long long channel_stride, long long time_stride) {
  const int position = blockIdx.x * blockDim.x + threadIdx.x;
  if (position >= out_length) return;
  const long long batch = blockIdx.z;
  const long long channel = blockIdx.y;
  x += batch * batch_stride + channel * channel_stride;

  const int origin = position * step - pad;
  const int begin = max(origin, 0);
  const int end = min(origin + window, L);
  float sum = 0.0f;
  for (int i = begin; i < end; ++i) sum += x[i * time_stride];
  y[(batch * C + channel) * out_length + position] = sum / (end - begin);
}
