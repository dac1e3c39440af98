// A block owns 32 channels of one sequence, a lane one of them. In each tile of time, a warp composes its
// STEPS steps into one map h -> gain * h + shift, finds its incoming state from the maps of the warps before
// it, and replays its steps from there.

constexpr int LANES = 32;

struct Strides { long long batch, time, channel; };

template <int WARPS, int STEPS>
__global__ void linear_scan(const float* a, Strides a_stride, const float* b, Strides b_stride,
                            const float* initial_state, float* h, float* final_state, int T, int D) {
  __shared__ float gains[WARPS][LANES], shifts[WARPS][LANES];
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int channel = blockIdx.x * LANES + lane;
  const int batch = blockIdx.y;
  a += batch * a_stride.batch + channel * a_stride.channel;
  b += batch * b_stride.batch + channel * b_stride.channel;

  float carry = channel < D ? initial_state[batch * D + channel] : 0.0f;
  for (int start = 0; start < T; start += WARPS * STEPS) {
    const int first = start + warp * STEPS;
    float decays[STEPS], inputs[STEPS];
    float gain = 1.0f;
    float shift = 0.0f;
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      // Steps past the end are the identity, so the carry ends as the final state.
      const int t = first + s;
      const bool live = t < T && channel < D;
      decays[s] = live ? a[t * a_stride.time] : 1.0f;
      inputs[s] = live ? b[t * b_stride.time] : 0.0f;
      gain *= decays[s];
      shift = decays[s] * shift + inputs[s];
    }
    gains[warp][lane] = gain;
    shifts[warp][lane] = shift;
    __syncthreads();

    float state = carry;
    for (int w = 0; w < WARPS; ++w) {
      carry = gains[w][lane] * carry + shifts[w][lane];
      if (w < warp) state = carry;
    }
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const int t = first + s;
      state = decays[s] * state + inputs[s];
      if (t < T && channel < D) h[(batch * T + t) * D + channel] = state;
    }
    __syncthreads();  // the next tile overwrites the maps
  }
  if (warp == 0 && channel < D) final_state[batch * D + channel] = carry;
}
