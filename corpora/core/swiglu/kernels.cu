__device__ float silu(float x) { return x / (1.0f + expf(-x)); }

// One thread for each output.
__global__ void swiglu(const __nv_bfloat16* x, long long row_stride, long long column_stride,
                       __nv_bfloat16* y, int d) {
  const int row = blockIdx.y;
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= d) return;

  x += row * row_stride;
  const float gate = __bfloat162float(x[column * column_stride]);
  const float up = __bfloat162float(x[(d + column) * column_stride]);
  y[row * d + column] = __float2bfloat16(silu(gate) * up);
}
