// Abstract SOCK_SEQPACKET sockets between processes of one user.
#pragma once

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

socklen_t init_abstract_address(struct sockaddr_un *address, const char *name);
bool is_same_user(int socket);
int connect_to_socket(const char *name);
int accept_connection(int listener);
bool get_peer_credentials(int socket, struct ucred *peer);
