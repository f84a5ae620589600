// With FAKE_LEAKED_BYTES, what the real cuInit acquires and nothing releases: heap memory, reserved
// addresses, a thread that waits in poll, descriptors, a key and an exit handler. FAKE_REFERENCE
// adds something that prevents unloading: `read` makes that thread wait in read, and the others are
// below.
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

static char *leaked_block;
static pthread_key_t key;

static bool has_reference(const char *name) {
  return !strcmp(getenv("FAKE_REFERENCE") ?: "", name);
}

static void handle_signal(int signal_number) { *leaked_block = signal_number; }

static void write_block(void) { ++*(volatile char *)leaked_block; }

static void destroy_value(void *value) { ++*(volatile char *)value; }

static void *wait_for_event(void *fd) {
  if (has_reference("read")) eventfd_read((intptr_t)fd, &(eventfd_t){0});
  poll(&(struct pollfd){.fd = (intptr_t)fd, .events = POLLIN}, 1, -1);
  abort();
}

void acquire_leaked_resources(void) {
  size_t size = get_setting("FAKE_LEAKED_BYTES", 0);
  if (!size) return;
  for (size_t i = 0; i < size / 4096; i++) leaked_block = memset(malloc(4096), 1, 4096);
  int (*create_pipe)(int[2], int) = dlvsym(dlopen(NULL, RTLD_LAZY), "pipe2", "GLIBC_2.9") ?: pipe2;
  create_pipe((int[2]){0}, O_CLOEXEC);
  char *reservation = mmap(NULL, 12L << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  munmap(reservation + (1 << 30), 1 << 20);
  open("/dev/null", O_RDONLY | O_CLOEXEC);
  pthread_create(&(pthread_t){0}, NULL, wait_for_event, (void *)(intptr_t)eventfd(0, EFD_CLOEXEC));
  pthread_key_create(&key, destroy_value);
  atexit(write_block);
  pthread_atfork(has_reference("fork") ? write_block : NULL, NULL, write_block);
  if (has_reference("signal")) signal(SIGUSR2, handle_signal);
  if (has_reference("stack")) pthread_attr_setstack(&(pthread_attr_t){0}, leaked_block, 4096);
}

void set_thread_value(void) {
  if (leaked_block) pthread_setspecific(key, leaked_block);
}
