// What a real NCCL still holds after a fault: heap memory, a shared mapping, sockets, an InfiniBand
// device, and threads in each kind of wait. With FAKE_NCCL_BLOCKED_THREAD, one also waits in
// `pause`.
#include <dlfcn.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>

enum { LEAKED_BYTES = 16 << 20 };

static std::mutex mutex;
static pthread_cond_t c_condition = PTHREAD_COND_INITIALIZER;
static void *volatile leaked_block;
static thread_local std::string last_error;

static int listener;

// NCCL's exit handler writes to a descriptor, whose number would have been reused.
static void require_open_descriptor() {
  if (listen(listener, 1)) abort();
}

template <typename Function>
static void repeat_in_thread(Function function) {
  std::thread([function] {
    for (;;) function();
  }).detach();
}

static void start_socket_threads() {
  sockaddr_un address = {AF_UNIX, {}};
  socklen_t size = sizeof address;
  listener = socket(AF_UNIX, SOCK_STREAM, 0);
  int client = socket(AF_UNIX, SOCK_STREAM, 0);
  if (bind(listener, (sockaddr *)&address, sizeof(sa_family_t)) || listen(listener, 1) ||
      getsockname(listener, (sockaddr *)&address, &size) ||
      connect(client, (sockaddr *)&address, size))
    abort();
  repeat_in_thread([] { accept(listener, nullptr, nullptr); });
  repeat_in_thread([client] {
    pollfd entry = {client, POLLIN, 0};
    poll(&entry, 1, 500);
  });
}

static void start_verbs_thread() {
  static const char name[] = "libibverbs.so.1";  // also the version of the fake's symbols
  void *library = dlopen(name, RTLD_NOW);
  void *context = ((void *(*)(void *))dlvsym(library, "ibv_open_device", name))(nullptr);
  auto get_event = (int (*)(void *, uint64_t *))dlvsym(library, "ibv_get_async_event", name);
  repeat_in_thread([=] {
    uint64_t event;
    get_event(context, &event);
  });
}

static void start_waiting_threads() {
  repeat_in_thread([] {
    static auto *condition = new std::condition_variable;
    std::unique_lock<std::mutex> lock(mutex);
    condition->wait(lock);
  });
  repeat_in_thread([] {
    std::lock_guard<std::mutex> lock(mutex);
    pthread_cond_wait(&c_condition, mutex.native_handle());
  });
  repeat_in_thread([] {
    timespec deadline = {time(nullptr) + 3600, 0};
    std::lock_guard<std::mutex> lock(mutex);
    pthread_cond_timedwait(&c_condition, mutex.native_handle(), &deadline);
  });
  repeat_in_thread([] { std::thread([] { usleep(100000), sched_yield(); }).join(); });
  repeat_in_thread([] { std::this_thread::sleep_for(std::chrono::milliseconds(100)); });
  if (getenv("FAKE_NCCL_BLOCKED_THREAD")) repeat_in_thread(pause);
}

extern "C" void acquire_leaked_resources() {
  char path[] = "/dev/shm/fake-nccl-XXXXXX";
  int fd = mkstemp(path);
  if (unlink(path) || ftruncate(fd, LEAKED_BYTES)) abort();
  memset(mmap(nullptr, LEAKED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), 1, LEAKED_BYTES);
  leaked_block = memset(malloc(LEAKED_BYTES), 1, LEAKED_BYTES);
  last_error = path;
  start_socket_threads();
  start_verbs_thread();
  start_waiting_threads();
  atexit(require_open_descriptor);
}
