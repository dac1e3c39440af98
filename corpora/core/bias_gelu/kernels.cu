constexpr int VECTOR = 8;  // halves in 16 bytes
constexpr float SQRT_2_OVER_PI = 0.7978845608028654f;

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
__device__ float gelu(float x) {
  const float inner = SQRT_2_OVER_PI * (x + 0.044715f * x * x * x);
  return x / (1.0f + expf(-2.0f * inner));
}

// Treats the matrix as flat, so a vector may straddle rows and any row length will do.
__global__ void bias_gelu(const __half* x, const __half* bias, __half* y, int total, int n) {
  const int first = blockIdx.x * blockDim.x + threadIdx.x;
  const int step = gridDim.x * blockDim.x;
  const bool aligned = reinterpret_cast<unsigned long long>(x) % sizeof(uint4) == 0;
  const int vectors = aligned ? total / VECTOR : 0;

  for (int v = first; v < vectors; v += step) {
    uint4 packed = reinterpret_cast<const uint4*>(x)[v];
    __half* values = reinterpret_cast<__half*>(&packed);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
      const int column = (v * VECTOR + j) % n;
      values[j] = __float2half(gelu(__half2float(values[j]) + __half2float(bias[column])));
    }
    reinterpret_cast<uint4*>(y)[v] = packed;
  }

  // The tail, or everything if x is misaligned.
  for (int i = vectors * VECTOR + first; i < total; i += step) {
    y[i] = __float2half(gelu(__half2float(x[i]) + __half2float(bias[i % n])));
  }
}
