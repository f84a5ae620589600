// The exported bind, which gives each instance's socket a unique name.
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/macros.h"
#include "recovery/instance_lifecycle.h"

// Every instance binds one abstract socket named after the process, and fails if that name is in
// use. The name of a clone's socket gets `initializing_clone_id` as a suffix.
EXPORT int bind(int socket, __CONST_SOCKADDR_ARG socket_address, socklen_t size) {
  static const char prefix[] = "\0cuda-uvmfd-";
  const struct sockaddr *address = socket_address.__sockaddr__;
  struct sockaddr_un renamed = {0};
  if (initializing_clone_id && address->sa_family == AF_UNIX && size <= sizeof renamed) {
    memcpy(&renamed, address, size);
    if (!memcmp(renamed.sun_path, prefix, sizeof prefix - 1)) {
      char *end = strchr(renamed.sun_path + 1, '\0');
      end += snprintf(end, (char *)(&renamed + 1) - end, "-%u", initializing_clone_id);
      address = (struct sockaddr *)&renamed;
      size = end - (char *)&renamed;
    }
  }
  return syscall(SYS_bind, socket, address, size);
}
