#include "exchange/tcp/socket.h"

#include "base/text.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    TYPE_FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK
};

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Probes keep a connection that is idle between checkpoints in a firewall's table. */
static int tune(int fd)
{
    if (fd >= 0) {
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 120);
    }
    return fd;
}

static int give_up(int fd)
{
    int cause = errno;
    if (fd >= 0)
        close(fd);
    errno = cause;
    return -1;
}

static int listen_on(sa_family_t family, uint16_t *port)
{
    union {
        struct sockaddr_in6 v6;
        struct sockaddr_in v4;
        struct sockaddr any;
    } address = {.v6 = {.sin6_family = family}};
    socklen_t size = family == AF_INET6 ? sizeof address.v6 : sizeof address.v4;
    int fd = socket(family, SOCK_STREAM | TYPE_FLAGS, 0);
    if (fd < 0)
        return -1;
    if (family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd, &address.any, size) != 0 || listen(fd, SOMAXCONN) != 0 || getsockname(fd, &address.any, &size) != 0)
        return give_up(fd);
    *port = ntohs(family == AF_INET6 ? address.v6.sin6_port : address.v4.sin_port);
    return fd;
}

int socket_listen(uint16_t *port)
{
    int fd = listen_on(AF_INET6, port);
    return fd >= 0 ? fd : listen_on(AF_INET, port);
}

int socket_accept(int listener)
{
    return tune(accept4(listener, NULL, NULL, TYPE_FLAGS));
}

static bool wait_for(int fd, short events, deadline_t *deadline)
{
    int ready = deadline_poll(deadline, &(struct pollfd){.fd = fd, .events = events}, 1);
    if (ready == 0)
        errno = ETIMEDOUT;
    return ready > 0;
}

static int connect_to(const struct addrinfo *address, deadline_t *deadline)
{
    int cause = 0;
    int fd = tune(socket(address->ai_family, SOCK_STREAM | TYPE_FLAGS, 0));
    if (fd < 0 || (connect(fd, address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) ||
        !wait_for(fd, POLLOUT, deadline) || getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause}))
        return give_up(fd);
    errno = cause;
    return cause ? give_up(fd) : fd;
}

int socket_connect(const char *host, uint16_t port, deadline_t *deadline)
{
    char service[8];
    struct addrinfo *addresses = NULL;
    text_format(service, sizeof service, "%u", port);
    if (getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses) != 0) {
        errno = EHOSTUNREACH;
        return -1;
    }
    int fd = -1;
    for (const struct addrinfo *address = addresses; address && fd < 0; address = address->ai_next) {
        /* An address that swallows packets must leave time for the next. */
        double allowed = address->ai_next ? deadline->left / 3 : deadline->left;
        deadline_t share = deadline_in(allowed);
        fd = connect_to(address, &share);
        *deadline = (deadline_t){deadline->left - (allowed - share.left), share.checked};
    }
    int cause = errno;
    freeaddrinfo(addresses);
    errno = cause;
    return fd;
}

static bool may_retry(int fd, short events, deadline_t *deadline)
{
    return errno == EINTR || (errno == EAGAIN && wait_for(fd, events, deadline));
}

bool socket_send(int fd, rngckpt_buffer_t first, rngckpt_buffer_t second, deadline_t *deadline)
{
    struct iovec left[] = {{(void *)first.data, first.size}, {(void *)second.data, second.size}};
    while (left[0].iov_len + left[1].iov_len) {
        ssize_t sent = sendmsg(fd, &(struct msghdr){.msg_iov = left, .msg_iovlen = 2}, MSG_NOSIGNAL);
        if (sent < 0 && !may_retry(fd, POLLOUT, deadline))
            return false;
        for (int i = 0; i < 2 && sent > 0; i++) {
            size_t done = (size_t)sent < left[i].iov_len ? (size_t)sent : left[i].iov_len;
            left[i] = (struct iovec){(char *)left[i].iov_base + done, left[i].iov_len - done};
            sent -= (ssize_t)done;
        }
    }
    return true;
}

bool socket_receive(int fd, void *data, size_t size, deadline_t *deadline)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = recv(fd, (char *)data + done, size - done, 0);
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0 && !may_retry(fd, POLLIN, deadline))
            return false;
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}
