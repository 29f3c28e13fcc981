#include "base/relay_protocol.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

socklen_t relay_address(const char *name, struct sockaddr_un *address)
{
    size_t size = strnlen(name, sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, size);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + size);
}

pid_t relay_peer(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid() ? peer.pid : -1;
}

bool relay_send(int fd, relay_kind_t kind, int64_t value)
{
    relay_message_t message = {kind, value};
    return send(fd, &message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof message;
}

int relay_receive(int fd, relay_message_t *message)
{
    *message = (relay_message_t){0};
    ssize_t got = recv(fd, message, sizeof *message, MSG_DONTWAIT);
    if (got < 0 && errno == ECONNRESET) /* the other end left a message unread; its own are still to come */
        got = recv(fd, message, sizeof *message, MSG_DONTWAIT);
    if (got > 0)
        return 1;
    return got < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : -1;
}
