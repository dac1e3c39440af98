// A block takes one chunk. Each rate is 1 - beta, formed on the host: in fp32 it would lose most digits.
__global__ void adamw(const float* param, const float* grad, const float* m, const float* v,
                      const float* lr_ptr, const int* step_ptr, float* new_param, float* new_m, float* new_v,
                      int n, int chunk, float rate1, float rate2, float eps, float weight_decay) {
  const float lr = *lr_ptr;
  const float step = *step_ptr;
  // 1 - beta^step, without the cancellation of the first steps.
  const float correction1 = -expm1f(step * log1pf(-rate1));
  const float correction2 = -expm1f(step * log1pf(-rate2));

  const int start = blockIdx.x * chunk;
  const int end = min(start + chunk, n);
  for (int i = start + threadIdx.x; i < end; i += blockDim.x) {
    const float g = grad[i];
    const float first = m[i] + rate1 * (g - m[i]);
    const float second = v[i] + rate2 * (g * g - v[i]);
    const float update = first / correction1 / (sqrtf(second / correction2) + eps);
    new_param[i] = param[i] - lr * (update + weight_decay * param[i]);
    new_m[i] = first;
    new_v[i] = second;
  }
}
