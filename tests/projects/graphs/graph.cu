#include <stdio.h>

__global__ void shift(const float* x, float* y, int n) {
  for (int i = 0; i < n; i++) y[i] = x[i] + 0.5f;
}

int main() {
  float host[3] = {1, 2, 3}, *x, *y;
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  cudaMalloc(&x, 12), cudaMalloc(&y, 12), cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  shift<<<1, 1, 0, stream>>>(x, y, 3);
  if (cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&ready, graph)) return 2;
  cudaMemcpy(x, host, 12, cudaMemcpyHostToDevice);
  if (cudaGraphLaunch(ready, stream) || cudaStreamSynchronize(stream)) return 3;
  cudaMemcpy(host, y, 12, cudaMemcpyDeviceToHost);
  return host[2] != 3.5f;
}
