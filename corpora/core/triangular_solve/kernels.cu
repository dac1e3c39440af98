constexpr int LANES = 32;

// A warp solves one system for SIDES right-hand sides, with a lane for each row.
template <int WARPS, int SIDES>
__global__ void triangular_solve(const float* a, const float* b, float* x, int systems, int n, int sides) {
  __shared__ float matrices[WARPS][LANES][LANES + 1];  // padded, since the lanes read down a column
  __shared__ float solved[WARPS][SIDES];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int system = blockIdx.x * WARPS + warp;
  if (system >= systems) return;
  const int first_side = blockIdx.y * SIDES;
  const int count = min(SIDES, sides - first_side);
  const int base = (system * n + lane) * sides + first_side;

  for (int i = 1; i < n; ++i) {
    if (lane < i) matrices[warp][i][lane] = a[(system * n + i) * n + lane];
  }
  float own[SIDES];
  for (int r = 0; r < SIDES; ++r) own[r] = lane < n && r < count ? b[base + r] : 0.0f;

  // Row j is final once the rows above it have been taken out of it.
  for (int j = 0; j < n - 1; ++j) {
    if (lane == j) {
      for (int r = 0; r < SIDES; ++r) solved[warp][r] = own[r];
    }
    __syncwarp();  // the first time, this publishes the matrix too
    if (lane > j && lane < n) {
      const float factor = matrices[warp][lane][j];
      for (int r = 0; r < SIDES; ++r) own[r] -= factor * solved[warp][r];
    }
    __syncwarp();  // every lane has read this row before the next replaces it
  }

  for (int r = 0; r < SIDES; ++r) {
    if (lane < n && r < count) x[base + r] = own[r];
  }
}
