
// Linked into an extension with --wrap, so that its launches and some of its calls of CUDA come to mutkern.
#include <cstdlib>
#include <cxxabi.h>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace mutkern {
struct Dim3 { unsigned x, y, z; };
// Returns CUDA's status, PASS_ON, or another negative number if it has failed. `values` are the arguments of the function.
using Callback = int (*)(const char* function, const size_t* values);
constexpr int PASS_ON = -1;  // to CUDA, as for a kernel that is not the extension's own, such as one of CUB's
constexpr int UNKNOWN_ERROR = 999;
static Callback callback;

static int call(const char* function, std::initializer_list<size_t> values) {
  return callback ? callback(function, values.begin()) : PASS_ON;
}

static std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> registered;
  return registered;
}

static int launch(const void* stub, const unsigned* shape, void** arguments, size_t shared) {
  return call("launch", {size_t(stub), size_t(names()[stub].c_str()), size_t(shape), size_t(arguments), shared});
}

// A stub from host_source.py leaves its address and its arguments here, for the launch that follows.
static thread_local const void* kept_stub;
static thread_local std::vector<std::string> kept;

__attribute__((noinline)) const void* here() { return __builtin_return_address(0); }
void begin_arguments(const void* stub) { kept_stub = stub, kept.clear(); }
void add_argument(const volatile void* value, size_t size) { kept.emplace_back((const char*)value, size); }

void launch_kept(const unsigned* shape, size_t shared) {
  std::vector<void*> arguments;
  for (std::string& value : kept) arguments.push_back(&value[0]);
  // The host code must not go on, since it might wait for a result for ever.
  if (launch(kept_stub, shape, arguments.data(), shared) < 0) throw std::runtime_error("a launch failed");
}

[[noreturn]] void exit(int status) { throw std::runtime_error("the extension called exit(" + std::to_string(status) + ")"); }

[[noreturn]] void unsupported(const char* what) {
  call("unsupported", {size_t(what)});
  throw std::runtime_error(what);
}

// The originals are weak, because the simulator has no CUDA library.
#define MUTKERN_WRAP(name, parameters, arguments, attempt) \
  __attribute__((weak)) int __real_##name parameters;      \
  int __wrap_##name parameters {                           \
    const int status = attempt;                            \
    return status >= 0 ? status : status == PASS_ON && __real_##name ? __real_##name arguments : UNKNOWN_ERROR; \
  }
#define MUTKERN_WRAP_LAUNCH(name)                                                                    \
  MUTKERN_WRAP(name, (const void* stub, Dim3 g, Dim3 b, void** values, size_t shared, void* stream), \
               (stub, g, b, values, shared, stream),                                                 \
               launch(stub, std::vector<unsigned>({g.x, g.y, g.z, b.x, b.y, b.z}).data(), values, shared))
// For a function with up to six integers or pointers, which are all passed in registers.
#define MUTKERN_FORWARD(name) \
  MUTKERN_WRAP(name, (size_t a, size_t b, size_t c, size_t d, size_t e, size_t f), (a, b, c, d, e, f), \
               call(#name, {a, b, c, d, e, f}))

extern "C" {
__attribute__((visibility("default"))) void mutkern_set_callback(Callback given) { callback = given; }

MUTKERN_WRAP_LAUNCH(cudaLaunchKernel)
MUTKERN_WRAP_LAUNCH(cudaLaunchCooperativeKernel)
MUTKERN_FORWARDED_FUNCTIONS

// The rest is for code that nvcc has built.
__attribute__((weak)) void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*,
                                                         void*, void*, int*);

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

int __wrap___cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared, void* stream) {
  return __wrap_cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}
}
}  // namespace mutkern
