// Sends and receives one `struct message`, with at most one file descriptor.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "ipc/protocol.h"

// Copies `text` to the array `field`, truncated to fit.
#define COPY_TEXT(field, text) copy_text(field, sizeof(field), text)

void copy_text(char *destination, size_t size, const char *text);
struct message create_command_result(const char *failure_reason);
bool send_message(int socket, const struct message *message, int fd);
bool receive_message(int socket, struct message *message, int *fd);
bool send_with_flags(int socket, const struct message *message, int fd, int flags);
