
// Linked into an extension with --wrap, so that its <<<...>>> launches come here instead of to CUDA.
#include <cstdlib>
#include <cxxabi.h>
#include <map>
#include <string>

namespace mutkern_hook {
struct Dim3 { unsigned x, y, z; };
// Returns false for a kernel that is not from the extension's own sources, such as one of CUB's.
using Launcher = bool (*)(const char* name, const unsigned* shape, void** arguments, size_t shared);
static Launcher launcher;

static std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> registered;
  return registered;
}

static bool launch(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared) {
  const unsigned shape[] = {grid.x, grid.y, grid.z, block.x, block.y, block.z};
  return launcher && launcher(names()[stub].c_str(), shape, arguments, shared);
}

extern "C" {
void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*, void*, void*, int*);
int __real_cudaLaunchKernel(const void*, Dim3, Dim3, void**, size_t, void*);

__attribute__((visibility("default"))) void mutkern_set_launcher(Launcher given) { launcher = given; }

void __wrap___cudaRegisterFunction(void** module, const char* stub, char* function, const char* name, int limit,
                                   void* a, void* b, void* c, void* d, int* e) {
  char* readable = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  names()[stub] = readable && name[0] == '_' ? readable : name;
  std::free(readable);
  __real___cudaRegisterFunction(module, stub, function, name, limit, a, b, c, d, e);
}

// nvcc 13 launches by a handle, for which the stub's address serves. Older ones launch by that address.
int __wrap___cudaGetKernel(const void** handle, const void* stub) {
  *handle = stub;
  return 0;
}

int __wrap_cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared, void* stream) {
  if (launch(stub, grid, block, arguments, shared)) return 0;
  return __real_cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

int __wrap___cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared, void* stream) {
  return __wrap_cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}
}
}  // namespace mutkern_hook
