#include "stop/relay_link.h"

#include "base/deadline.h"
#include "base/plugin_variables.h"
#include "base/text.h"

#include <unistd.h>

enum {
    SECONDS_FOR_ANSWER = 5
};

void relay_link_open(relay_link_t *link)
{
    const char *name = env_text(VARIABLE_RELAY_SOCKET);
    struct sockaddr_un address;
    *link = (relay_link_t){.fd = name ? socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0) : -1};
    if (link->fd < 0)
        return;
    socklen_t size = relay_address(name, &address);
    link->connected = connect(link->fd, (struct sockaddr *)&address, size) == 0 && relay_peer(link->fd) >= 0;
    if (!link->connected)
        close(link->fd);
}

void relay_link_close(relay_link_t *link)
{
    if (link->connected)
        close(link->fd);
    link->connected = false;
}

bool relay_link_tell(relay_link_t *link, relay_kind_t kind, int64_t value)
{
    if (link->connected && !relay_send(link->fd, kind, value))
        relay_link_close(link);
    return link->connected;
}

/* Reads all that has come. True if `kind` was among it. */
static bool receive(relay_link_t *link, relay_kind_t kind)
{
    relay_message_t message;
    bool found = false;
    int got = 0;
    while (link->connected && (got = relay_receive(link->fd, &message)) > 0) {
        link->stop |= message.kind == RELAY_STOP;
        found |= message.kind == kind;
    }
    if (got < 0)
        relay_link_close(link);
    return found;
}

bool relay_link_has_stop(relay_link_t *link)
{
    receive(link, RELAY_STOP);
    return link->stop;
}

void relay_link_leave(relay_link_t *link)
{
    deadline_t deadline = deadline_in(SECONDS_FOR_ANSWER);
    relay_link_tell(link, RELAY_CLOSING, 0);
    while (link->connected && deadline_poll(&deadline, &(struct pollfd){.fd = link->fd, .events = POLLIN}, 1) > 0)
        if (receive(link, RELAY_LEAVE))
            return;
}
