// Stand-ins for CUDA's runtime and torch's CUDA classes. The simulator's memory is the host's, and a launch
// has ended when it returns. runtime_calls.py has the functions that need mutkern's state.
#define MUTKERN_DOES_NOTHING(name, ...) \
  extern "C" inline cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
#define MUTKERN_DOES(statement, name, ...) \
  extern "C" inline cudaError_t name(__VA_ARGS__) { statement; return cudaSuccess; }

MUTKERN_DOES_NOTHING(cudaDeviceSynchronize)
MUTKERN_DOES_NOTHING(cudaSetDevice, int)
MUTKERN_DOES_NOTHING(cudaDeviceSetCacheConfig, cudaFuncCache)
MUTKERN_DOES_NOTHING(cudaStreamSynchronize, cudaStream_t)
MUTKERN_DOES_NOTHING(cudaStreamDestroy, cudaStream_t)
MUTKERN_DOES_NOTHING(cudaStreamWaitEvent, cudaStream_t, cudaEvent_t, unsigned)
MUTKERN_DOES_NOTHING(cudaEventRecord, cudaEvent_t, cudaStream_t)
MUTKERN_DOES_NOTHING(cudaEventSynchronize, cudaEvent_t)
MUTKERN_DOES_NOTHING(cudaEventDestroy, cudaEvent_t)
MUTKERN_DOES(*device = 0, cudaGetDevice, int* device)
MUTKERN_DOES(*count = 1, cudaGetDeviceCount, int* count)
MUTKERN_DOES(*stream = nullptr, cudaStreamCreate, cudaStream_t* stream)
MUTKERN_DOES(*stream = nullptr, cudaStreamCreateWithFlags, cudaStream_t* stream, unsigned)
MUTKERN_DOES(*event = nullptr, cudaEventCreate, cudaEvent_t* event)
MUTKERN_DOES(*event = nullptr, cudaEventCreateWithFlags, cudaEvent_t* event, unsigned)
MUTKERN_DOES(*time = 1, cudaEventElapsedTime, float* time, cudaEvent_t, cudaEvent_t)
MUTKERN_DOES(*memory = std::malloc(size), cudaMallocHost, void** memory, size_t size)
MUTKERN_DOES(*memory = std::malloc(size), cudaHostAlloc, void** memory, size_t size, unsigned)
MUTKERN_DOES(std::free(memory), cudaFreeHost, void* memory)

extern "C" inline const char* cudaGetErrorString(cudaError_t error) { return error ? "invalid argument" : "no error"; }
extern "C" inline const char* cudaGetErrorName(cudaError_t error) { return error ? "cudaErrorInvalidValue" : "cudaSuccess"; }

namespace mutkern {
inline cudaDeviceProp* properties() {
  static cudaDeviceProp p = {"NVIDIA (simulated)"};
  p.major = MUTKERN_CAPABILITY / 10, p.minor = MUTKERN_CAPABILITY % 10;
  p.multiProcessorCount = MUTKERN_MULTIPROCESSORS, p.maxBlocksPerMultiProcessor = 16;
  p.warpSize = 32, p.maxThreadsPerBlock = 1024, p.maxThreadsPerMultiProcessor = MUTKERN_RESIDENT_THREADS;
  p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024, p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT_MAX, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.sharedMemPerBlock = 48 << 10, p.sharedMemPerBlockOptin = MUTKERN_SHARED_BYTES;
  p.sharedMemPerMultiprocessor = MUTKERN_SHARED_BYTES + 1024, p.reservedSharedMemPerBlock = 1024;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536, p.cooperativeLaunch = 1;
  p.totalGlobalMem = size_t(16) << 30, p.totalConstMem = 64 << 10, p.l2CacheSize = 32 << 20;
  return &p;
}

inline int attribute(cudaDeviceAttr name) {
  const cudaDeviceProp& p = *properties();
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return p.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return p.maxGridSize[2];
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrCooperativeLaunch: return p.cooperativeLaunch;
    default: unsupported("this attribute of the simulated GPU");
  }
}
}  // namespace mutkern

MUTKERN_DOES(*p = *mutkern::properties(), cudaGetDeviceProperties, cudaDeviceProp* p, int)
MUTKERN_DOES(*value = mutkern::attribute(name), cudaDeviceGetAttribute, int* value, cudaDeviceAttr name, int)

#ifndef MUTKERN_NONE_OF_TORCH
namespace c10::cuda {
struct CUDAStream {
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return nullptr; }
  void synchronize() const {}
};
struct CUDAGuard {
  template <class... Device> explicit CUDAGuard(const Device&...) {}
};
using OptionalCUDAGuard = CUDAGuard;
using CUDAStreamGuard = CUDAGuard;
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline DeviceIndex current_device() { return 0; }
inline void set_device(int) {}
inline void device_synchronize() {}
}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
inline cudaDeviceProp* getCurrentDeviceProperties() { return mutkern::properties(); }
inline cudaDeviceProp* getDeviceProperties(int) { return mutkern::properties(); }
inline int warp_size() { return 32; }
}  // namespace at::cuda

#define C10_CUDA_CHECK(call) \
  do { const cudaError_t error_ = call; TORCH_CHECK(!error_, "CUDA error: ", cudaGetErrorString(error_)); } while (0)
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#endif
