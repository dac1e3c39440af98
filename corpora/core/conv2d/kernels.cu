constexpr int SIZE = 3;
constexpr int PAD = 1;
constexpr int TAPS = SIZE * SIZE;

// A block computes FILTERS channels of a tile of pixels, one input channel at a time.
// The THREADS_Z threads of a pixel divide the filters between them.
template <int TILE_H, int TILE_W, int FILTERS, int THREADS_Z>
__global__ void conv2d(const float* x, const float* weight, float* y, int C, int F, int H, int W) {
  constexpr int THREADS = TILE_H * TILE_W * THREADS_Z;
  constexpr int OWN = FILTERS / THREADS_Z;
  constexpr int PATCH_H = TILE_H + 2 * PAD;
  constexpr int PATCH_W = TILE_W + 2 * PAD;
  __shared__ float patch[PATCH_H][PATCH_W];
  __shared__ float taps[FILTERS][TAPS];
  const int tid = (threadIdx.z * TILE_H + threadIdx.y) * TILE_W + threadIdx.x;
  const int tiles_across = (W + TILE_W - 1) / TILE_W;
  const int top = blockIdx.x / tiles_across * TILE_H;
  const int left = blockIdx.x % tiles_across * TILE_W;
  const int first_filter = blockIdx.y * FILTERS;
  const int batch = blockIdx.z;

  float acc[OWN] = {};
  for (int c = 0; c < C; ++c) {
    const float* plane = x + (batch * C + c) * H * W;
    for (int i = tid; i < PATCH_H * PATCH_W; i += THREADS) {
      const int h = top + i / PATCH_W - PAD;
      const int w = left + i % PATCH_W - PAD;
      patch[i / PATCH_W][i % PATCH_W] = h >= 0 && h < H && w >= 0 && w < W ? plane[h * W + w] : 0.0f;
    }
    for (int i = tid; i < FILTERS * TAPS; i += THREADS) {
      const int filter = first_filter + i / TAPS;
      taps[i / TAPS][i % TAPS] = filter < F ? weight[(filter * C + c) * TAPS + i % TAPS] : 0.0f;
    }
    __syncthreads();

    for (int dy = 0; dy < SIZE; ++dy) {
      for (int dx = 0; dx < SIZE; ++dx) {
        const float value = patch[threadIdx.y + dy][threadIdx.x + dx];
        for (int f = 0; f < OWN; ++f) acc[f] += value * taps[threadIdx.z * OWN + f][dy * SIZE + dx];
      }
    }
    __syncthreads();
  }

  const int row = top + threadIdx.y;
  const int column = left + threadIdx.x;
  if (row >= H || column >= W) return;
  for (int f = 0; f < OWN; ++f) {
    const int filter = first_filter + threadIdx.z * OWN + f;
    if (filter < F) y[((batch * F + filter) * H + row) * W + column] = acc[f];
  }
}
