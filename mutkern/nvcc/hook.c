// Linked into a project's binaries with --wrap. It passes their calls of CUDA to mutkern, which is either in
// this process or at the other end of a socket. device/native/server.py has the other side.
// Without mutkern, every call goes to CUDA.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// No function of CUDA has more words of arguments, and none has a floating-point one. A function ignores
// the words that it does not take, so one type serves for all.
typedef size_t word;
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l
typedef word Function(PARAMETERS);
#pragma GCC visibility push(hidden)
#define REAL(name) extern Function __real_##name __attribute__((visibility("default")));
#define WEAK(name) extern Function __real_##name __attribute__((weak, visibility("default")));
WEAK(cudaLaunchKernel) WEAK(cudaLaunchKernel_ptsz) WEAK(cudaFuncGetAttributes) WEAK(cudaGetSymbolAddress)
WEAK(__cudaRegisterFunction) WEAK(__cudaRegisterVar) WEAK(__cudaRegisterManagedVar)
WEAK(__cudaRegisterFatBinary)

enum { PASS_ON = -1, RETURN = 0, READ, WRITE, CALL };
struct Symbol { word address, name, image; };
static struct {
  void *dlopen, *dlsym, *malloc;
  Function *launch, *attributes, *symbol_address;
  struct Symbol* symbols;
  word count;
} hook = {dlopen, dlsym, malloc, __real_cudaLaunchKernel, __real_cudaFuncGetAttributes, __real_cudaGetSymbolAddress};
struct Request { char name[64]; word pid, hook, real, arguments[12]; };

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int server = -1;
static pid_t connected;

static void transfer(int is_out, void* data, size_t size) {
  for (char* at = data; size;) {
    ssize_t done = is_out ? send(server, at, size, MSG_NOSIGNAL) : recv(server, at, size, 0);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0 && errno == EFAULT) abort();  // the program gave CUDA a bad pointer
    if (done <= 0) _exit(70);
    at += done, size -= done;
  }
}

static long over_socket(const char* path, struct Request* request) {
  if (connected != getpid()) {
    struct sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(server, (struct sockaddr*)&address, sizeof address)) perror("mutkern"), _exit(70);
    connected = getpid();
  }
  fflush(stdout);  // the output so far may already hold the verdict
  transfer(1, request, sizeof *request);
  for (word w[14];;) {
    transfer(0, w, sizeof w);
    if (w[0] == RETURN) return w[1];
    if (w[0] == CALL) {
      word result = ((Function*)w[1])(w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13]);
      transfer(1, &result, sizeof result);
    } else {
      transfer(w[0] == READ, (void*)w[1], w[2]);
    }
  }
}

static word forward(const char* name, Function* real, PARAMETERS) {
  struct Request request = {"", getpid(), (word)&hook, (word)real, {ARGUMENTS}};
  strncpy(request.name, name, sizeof request.name - 1);
  const char *own = getenv("MUTKERN_CALLBACK"), *path = getenv("MUTKERN_SOCKET");
  word pid = 0, callback = 0;
  long status = PASS_ON;
  // After exec, the process has the same number but no Python.
  if (own && sscanf(own, "%zu %zu", &pid, &callback) == 2 && pid == request.pid && dlsym(RTLD_DEFAULT, "Py_IsInitialized")) {
    status = ((long (*)(struct Request*))callback)(&request);
  } else if (path) {
    pthread_mutex_lock(&turn);
    status = over_socket(path, &request);
    pthread_mutex_unlock(&turn);
  }
  return status != PASS_ON ? status : real ? real(ARGUMENTS) : 0;
}

static void at_exit(void) {
  if (connected == getpid()) forward("exit", NULL, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
}

// This must run before CUDA's own handler, so it is registered after CUDA has started.
static word after_launch(word status) {
  static int is_registered;
  if (!is_registered) is_registered = !atexit(at_exit);
  return status;
}

#define WRAP(name) \
  word __wrap_##name(PARAMETERS) { \
    const word status = forward(#name, __real_##name, ARGUMENTS); \
    return strstr(#name, "Launch") ? after_launch(status) : status; \
  }
MUTKERN_WRAPPED

// The number of the mutant that a function with launch code is to be. nvcc/launch_code.py writes the calls.
int mutkern_chosen(const char* function) { return forward("chosen", NULL, (word)function, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0); }

// Binaries register thousands of kernels as they load, so mutkern reads this table only when one is launched.
static word image;
static void remember(word address, word name) {
  if (hook.count % 1024 == 0) hook.symbols = realloc(hook.symbols, (hook.count + 1024) * sizeof *hook.symbols);
  hook.symbols[hook.count++] = (struct Symbol){address, name, image};
}
word __wrap___cudaRegisterFatBinary(PARAMETERS) { return image = ((word*)a)[1], __real___cudaRegisterFatBinary(ARGUMENTS); }
word __wrap___cudaRegisterFunction(PARAMETERS) { return remember(b, d), __real___cudaRegisterFunction(ARGUMENTS); }
word __wrap___cudaRegisterVar(PARAMETERS) { return remember(b, d), __real___cudaRegisterVar(ARGUMENTS); }
word __wrap___cudaRegisterManagedVar(PARAMETERS) { return remember(b, d), __real___cudaRegisterManagedVar(ARGUMENTS); }

// <<<...>>> keeps its configuration here while the arguments are evaluated. CUDA's own stack needs a driver.
struct Dim3 { unsigned x, y, z; };
static __thread struct Configuration { struct Dim3 grid, block; size_t shared; void* stream; } pending[16];
static __thread unsigned depth;
unsigned __wrap___cudaPushCallConfiguration(struct Dim3 grid, struct Dim3 block, size_t shared, void* stream) {
  pending[depth++ % 16] = (struct Configuration){grid, block, shared, stream};
  return 0;
}
int __wrap___cudaPopCallConfiguration(struct Dim3* grid, struct Dim3* block, size_t* shared, void** stream) {
  const struct Configuration top = pending[--depth % 16];
  *grid = top.grid, *block = top.block, *shared = top.shared, *stream = top.stream;
  return 0;
}

// nvcc 13 launches by a handle, for which the kernel's address serves.
int __wrap___cudaGetKernel(word* handle, word address) { return *handle = address, 0; }
word __wrap___cudaLaunchKernel(PARAMETERS) { return after_launch(forward("cudaLaunchKernel", __real_cudaLaunchKernel, ARGUMENTS)); }
word __wrap___cudaLaunchKernel_ptsz(PARAMETERS) {
  return after_launch(forward("cudaLaunchKernel_ptsz", __real_cudaLaunchKernel_ptsz, ARGUMENTS));
}
