constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ float warp_sum(float x) {
  for (int offset = LANES / 2; offset > 0; offset /= 2) x += __shfl_xor_sync(ALL_LANES, x, offset);
  return x;
}

// A block takes ROWS rows. First each warp finds one row's statistics; then each thread walks down columns,
// so that a column costs the block only one atomic for each of dweight and dbias, which start at zero.
template <int ROWS>
__global__ void layer_norm_backward(const float* dy, const float* x, const float* weight, float* dx,
                                    float* dweight, float* dbias, int m, int n, float eps) {
  __shared__ float means[ROWS], rstds[ROWS], mean_grads[ROWS], projections[ROWS];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int first = blockIdx.x * ROWS;
  const int rows = min(ROWS, m - first);

  if (warp < rows) {
    const int base = (first + warp) * n;
    float sum = 0.0f;
    float grads = 0.0f;
    for (int i = lane; i < n; i += LANES) {
      sum += x[base + i];
      grads += dy[base + i] * weight[i];
    }
    const float mean = warp_sum(sum) / n;
    const float mean_grad = warp_sum(grads) / n;

    // The gradient is centred too, or its mean would magnify the rounding of x's mean.
    float squares = 0.0f;
    float products = 0.0f;
    for (int i = lane; i < n; i += LANES) {
      const float centred = x[base + i] - mean;
      squares += centred * centred;
      products += (dy[base + i] * weight[i] - mean_grad) * centred;
    }
    const float rstd = rsqrtf(warp_sum(squares) / n + eps);
    const float projection = warp_sum(products) * rstd / n;
    if (lane == 0) {
      means[warp] = mean;
      rstds[warp] = rstd;
      mean_grads[warp] = mean_grad;
      projections[warp] = projection;
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    float weight_sum = 0.0f;
    float bias_sum = 0.0f;
    for (int r = 0; r < rows; ++r) {
      const int cell = (first + r) * n + i;
      const float upstream = dy[cell];
      const float normed = (x[cell] - means[r]) * rstds[r];
      dx[cell] = rstds[r] * (upstream * weight[i] - mean_grads[r] - normed * projections[r]);
      weight_sum += upstream * normed;
      bias_sum += upstream;
    }
    atomicAdd(&dweight[i], weight_sum);
    atomicAdd(&dbias[i], bias_sum);
  }
}
