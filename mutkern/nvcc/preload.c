// Loaded into every process of a project's build and tests. A build may name its compiler and linker in any
// way, so they are recognised as they start. It also shows the compiler edited texts in place of some files.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char* base_name(const char* path) {
  const char* slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

static int is_linker(const char* name) {
  static const char* const patterns[] = {"ld", "ld.*", "*-ld", "*-ld.*", "lld", "mold"};
  for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++)
    if (!fnmatch(patterns[i], name, 0)) return 1;
  return 0;
}

__attribute__((constructor)) static void hand_over_to_wrapper(int argc, char** argv) {
  char program[PATH_MAX] = {0};
  char *python = getenv("MUTKERN_PYTHON"), *wrapper = getenv("MUTKERN_WRAPPER");
  if (!python || !wrapper || readlink("/proc/self/exe", program, sizeof program - 1) < 0) return;
  const char* name = base_name(program);
  char* tool = !strcmp(name, "nvcc") ? "MUTKERN_IN_NVCC" : is_linker(name) ? "MUTKERN_IN_LINKER" : NULL;
  if (!tool || getenv(tool)) return;
  setenv(tool, "1", 1);
  char* head[] = {python, "-I", "-S", wrapper, tool, program};
  char** words = calloc(argc + 7, sizeof *words);
  memcpy(words, head, sizeof head);
  memcpy(words + 6, argv, argc * sizeof *argv);
  execv(python, words);
  _exit(127);
}

// MUTKERN_EDITED has pairs of lines: the real path of a file, and the file to read in its place.
static const char* edited(const char* path, char* found) {
  const char* list = getenv("MUTKERN_EDITED");
  if (!list || !*list || !realpath(path, found)) return path;
  for (const char *other, *end; (other = strchr(list, '\n')) && (end = strchr(++other, '\n')); list = end + 1)
    if (strlen(found) == (size_t)(other - list - 1) && !strncmp(list, found, other - list - 1)) {
      memcpy(found, other, end - other);
      found[end - other] = 0;
      return found;
    }
  return path;
}

#define REDIRECT(name)                                                          \
  int name(const char* path, int flags, ...) {                                  \
    static int (*real)(const char*, int, ...);                                  \
    char found[PATH_MAX];                                                       \
    va_list rest;                                                               \
    va_start(rest, flags);                                                      \
    int mode = va_arg(rest, int);                                               \
    va_end(rest);                                                               \
    if (!real) real = dlsym(RTLD_NEXT, #name);                                  \
    return real((flags & O_ACCMODE) == O_RDONLY ? edited(path, found) : path, flags, mode); \
  }
REDIRECT(open)
REDIRECT(open64)
