#include "stop/relay_link.h"

#include "base/deadline.h"
#include "base/plugin_variables.h"
#include "base/process.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    SECONDS_FOR_ANSWER = 5
};

static int connect_to(const char *name)
{
    struct sockaddr_un address;
    int fd = name ? socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0) : -1;
    if (fd < 0)
        return -1;
    socklen_t size = relay_address(name, &address);
    if (connect(fd, (struct sockaddr *)&address, size) == 0 && relay_peer(fd) >= 0)
        return fd;
    close(fd);
    return -1;
}

/* A container may have dropped the variables. The relay is still an ancestor, and the kernel lists its socket. */
static int connect_to_ancestor(void)
{
    char name[16] = "";
    char start[RELAY_NAME_SIZE];
    char line[256];
    pid_t pid = 0;
    int fd = -1;
    for (pid_t next = getppid(); next > 1 && strcmp(name, RELAY_PROCESS_NAME) != 0; next = process_parent(pid, name))
        pid = next;
    FILE *sockets = strcmp(name, RELAY_PROCESS_NAME) == 0 ? fopen("/proc/net/unix", "re") : NULL;
    if (!sockets)
        return -1;
    text_format(start, sizeof start, " @" RELAY_SOCKET_START "%d.", pid);
    while (fd < 0 && fgets(line, sizeof line, sockets)) {
        line[strcspn(line, "\n")] = '\0';
        const char *found = strstr(line, start);
        fd = found ? connect_to(found + strlen(" @")) : -1;
    }
    (void)fclose(sockets);
    return fd;
}

void relay_link_open(relay_link_t *link, bool may_search)
{
    const char *step = env_text(VARIABLE_RELAY_SOCKET);
    const char *script = env_text(VARIABLE_SCRIPT_RELAY);
    bool stray = may_search && !step && !script;
    int fd = stray ? connect_to_ancestor() : connect_to(step ? step : script);
    *link = (relay_link_t){.connected = fd >= 0, .fd = fd, .script_fd = fd >= 0 && step ? connect_to(script) : -1};
    const char *dir = env_text("RNGCKPT_DIR");
    const char *helper_dir = env_text(VARIABLE_HELPER_DIR);
    if (dir && helper_dir && strcmp(dir, helper_dir) == 0)
        relay_link_tell(link, RELAY_SAME_DIR, 0);
    if (stray)
        relay_link_tell(link, RELAY_STRAY, 0);
}

void relay_link_close(relay_link_t *link)
{
    if (link->connected)
        close(link->fd);
    if (link->connected && link->script_fd >= 0)
        close(link->script_fd);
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
    relay_message_t message;
    receive(link, RELAY_STOP);
    /* A script that handles the signal decides for itself what its steps get. */
    while (link->connected && link->script_fd >= 0 && relay_receive(link->script_fd, &message) > 0)
        link->stop |= message.kind == RELAY_UNHANDLED;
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
