#include "api/exits.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include "base/dynamic_library.h"
#include "base/macros.h"
#include "ipc/message.h"
#include "ipc/supervisor_client.h"

static _Atomic pid_t reporting_pid;  // a child of vfork shares this, and must not report

static void send_exit_notification(enum message_kind kind) {
  int saved_errno = errno;
  if (reporting_pid == getpid()) send_notification((struct message){.kind = kind}, -1);
  errno = saved_errno;
}

static void report_exit_status(int status, void *unused) {
  (void)unused;
  if ((status & 0xff) == 0) send_exit_notification(EXITING);
}

void start_exit_reporting(void) {
  reporting_pid = getpid();
  on_exit(report_exit_status, NULL);
}

// Python's multiprocessing ends its workers with this.
EXPORT void _exit(int status) {
  report_exit_status(status, NULL);
  for (;;) syscall(SYS_exit_group, status);
}

EXPORT void _Exit(int status) { _exit(status); }

// Defines `get_next_NAME`. The look-up is made at load, because dlsym is unsafe after a fork.
#define DEFINE_NEXT(name)                                      \
  static void *get_next_##name(void) {                         \
    static void *_Atomic next;                                 \
    return next ?: (next = call_next_dlsym(RTLD_NEXT, #name)); \
  }                                                            \
  __attribute__((constructor)) static void resolve_next_##name(void) { get_next_##name(); }

DEFINE_NEXT(quick_exit)

EXPORT void quick_exit(int status) {
  report_exit_status(status, NULL);
  ((void (*)(int))get_next_quick_exit())(status);
  __builtin_unreachable();
}

// glibc's exec functions do not call each other through their symbols, so each needs a wrapper.
#define WRAP_EXEC(name, parameters, arguments) \
  DEFINE_NEXT(name)                            \
  EXPORT int name parameters {                 \
    int(*next) parameters = get_next_##name(); \
    if (!next) return errno = ENOSYS, -1;      \
    send_exit_notification(EXITING);           \
    int result = next arguments;               \
    send_exit_notification(EXEC_FAILED);       \
    return result;                             \
  }

typedef char *const string_array[];

WRAP_EXEC(execve, (const char *path, string_array argv, string_array envp), (path, argv, envp))
WRAP_EXEC(execv, (const char *path, string_array argv), (path, argv))
WRAP_EXEC(execvp, (const char *file, string_array argv), (file, argv))
WRAP_EXEC(execvpe, (const char *file, string_array argv, string_array envp), (file, argv, envp))
WRAP_EXEC(fexecve, (int fd, string_array argv, string_array envp), (fd, argv, envp))
WRAP_EXEC(execveat, (int fd, const char *path, string_array argv, string_array envp, int flags),
          (fd, path, argv, envp, flags))

typedef int exec_function(const char *, string_array, string_array);

// `rest` has the arguments after `first` up to a null pointer, and then envp if `has_envp`.
static int exec_argument_list(exec_function *exec, const char *path, const char *first,
                              va_list rest, bool has_envp) {
  va_list copy;
  va_copy(copy, rest);
  size_t argument_count = 0;
  for (const char *argument = first; argument; argument = va_arg(copy, char *)) argument_count++;
  va_end(copy);
  char *argv[argument_count + 1];
  argv[0] = (char *)first;
  for (size_t i = 1; i <= argument_count; i++) argv[i] = va_arg(rest, char *);
  return exec(path, argv, has_envp ? va_arg(rest, char **) : environ);
}

#define WRAP_VARIADIC_EXEC(name, exec, has_envp)                        \
  EXPORT int name(const char *path, const char *first, ...) {           \
    va_list rest;                                                       \
    va_start(rest, first);                                              \
    int result = exec_argument_list(exec, path, first, rest, has_envp); \
    va_end(rest);                                                       \
    return result;                                                      \
  }

WRAP_VARIADIC_EXEC(execl, execve, false)
WRAP_VARIADIC_EXEC(execle, execve, true)
WRAP_VARIADIC_EXEC(execlp, execvpe, false)
