struct Gradients { float gate, up; };

__device__ Gradients gradients(float dy, float gate, float up) {
  const float sigmoid = 1.0f / (1.0f + expf(-gate));
  const float silu = gate * sigmoid;
  const float slope = sigmoid + silu * (1.0f - sigmoid);
  return {dy * up * slope, dy * silu};
}

// Each thread takes a pair of neighbours; an odd count leaves one element over.
__global__ void swiglu_backward(const __nv_bfloat16* dy, const __nv_bfloat16* gate, const __nv_bfloat16* up,
                                __nv_bfloat16* dgate, __nv_bfloat16* dup, int n) {
  const int i = 2 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (i + 1 < n) {
    const float2 dys = __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(dy + i));
    const float2 gates = __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(gate + i));
    const float2 ups = __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(up + i));
    const Gradients low = gradients(dys.x, gates.x, ups.x);
    const Gradients high = gradients(dys.y, gates.y, ups.y);
    *reinterpret_cast<__nv_bfloat162*>(dgate + i) = __floats2bfloat162_rn(low.gate, high.gate);
    *reinterpret_cast<__nv_bfloat162*>(dup + i) = __floats2bfloat162_rn(low.up, high.up);
  } else if (i < n) {
    const Gradients last =
        gradients(__bfloat162float(dy[i]), __bfloat162float(gate[i]), __bfloat162float(up[i]));
    dgate[i] = __float2bfloat16(last.gate);
    dup[i] = __float2bfloat16(last.up);
  }
}
