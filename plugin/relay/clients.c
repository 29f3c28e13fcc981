#include "relay/clients.h"

#include "base/deadline.h"
#include "base/relay_protocol.h"
#include "relay/proc.h"

#include <signal.h>
#include <unistd.h>

size_t clients_list(const clients_t *clients, struct pollfd *fds)
{
    fds[0] = (struct pollfd){.fd = clients->listener, .events = POLLIN};
    for (size_t i = 0; i < clients->count; i++)
        fds[i + 1] = (struct pollfd){.fd = clients->items[i].fd, .events = POLLIN};
    return clients->count + 1;
}

static void take_connections(clients_t *clients)
{
    for (int fd; (fd = accept4(clients->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0;) {
        pid_t pid = relay_peer(fd);
        if (pid < 0 || clients->count == CLIENTS_MAX) {
            close(fd);
            continue;
        }
        clients->items[clients->count++] = (client_t){.fd = fd, .pid = pid};
        clients->used = true;
        if (clients->stop)
            relay_send(fd, RELAY_STOP, 0);
        if (clients->unhandled)
            relay_send(fd, RELAY_UNHANDLED, 0);
    }
}

static void take_time(const clients_t *clients, double *slowest, int64_t milliseconds)
{
    double seconds = (double)milliseconds / 1000;
    if (seconds > *slowest && clock_seconds() - seconds > clients->continued)
        *slowest = seconds;
}

static void take_message(clients_t *clients, client_t *client, const relay_message_t *message)
{
    switch (message->kind) {
    case RELAY_ASKING:
        client->asking = true;
        client->leader = message->value == 0;
        clients->led |= client->leader;
        break;
    case RELAY_WORKING:
        client->working = true;
        clients->end.program.worked |= !client->stopping;
        client->stopping = client->saved;
        break;
    case RELAY_AGREED:
        client->stopping = true;
        break;
    case RELAY_SAVED:
        clients->saved = client->saved = client->stopping = true;
        if (client->leader) {
            clients->end.kind = END_SAVED;
            clients->end.program.saved = true;
            clients->end.program.step = message->value;
        }
        break;
    case RELAY_CLOSING:
        client->closing = true;
        break;
    case RELAY_SAME_DIR:
        clients->same_dir = true;
        break;
    case RELAY_STRAY:
        clients->stray = true;
        break;
    case RELAY_RESUMED:
        clients->resumed |= message->value != 0;
        clients->end.program.afresh = !clients->resumed;
        break;
    case RELAY_STEP_TOOK:
        take_time(clients, &clients->slowest_step, message->value);
        break;
    case RELAY_SAVE_TOOK:
        take_time(clients, &clients->slowest_save, message->value);
        clients->saved_at = clock_seconds();
        break;
    default:
        break;
    }
}

void clients_serve(clients_t *clients)
{
    size_t kept = 0;
    take_connections(clients);
    for (size_t i = 0; i < clients->count; i++) {
        client_t *client = &clients->items[i];
        relay_message_t message;
        int got = 0;
        while (client->fd >= 0 && (got = relay_receive(client->fd, &message)) > 0)
            take_message(clients, client, &message);
        if (got < 0) {
            close(client->fd);
            client->fd = -1;
        }
        if (client->fd >= 0 || client->stopping)
            clients->items[kept++] = *client;
    }
    clients->count = kept;
}

void clients_stop(clients_t *clients)
{
    for (size_t i = 0; i < clients->count && !clients->stop; i++)
        relay_send(clients->items[i].fd, RELAY_STOP, 0);
    clients->stop = true;
}

void clients_unhandled(clients_t *clients)
{
    for (size_t i = 0; i < clients->count && !clients->unhandled; i++)
        relay_send(clients->items[i].fd, RELAY_UNHANDLED, 0);
    clients->unhandled = true;
}

bool clients_is_asking(const clients_t *clients, pid_t pid)
{
    for (size_t i = 0; i < clients->count; i++)
        if (clients->items[i].pid == pid && clients->items[i].asking)
            return true;
    return false;
}

bool clients_leader_working(const clients_t *clients)
{
    for (size_t i = 0; i < clients->count; i++)
        if (clients->items[i].leader && clients->items[i].working && clients->items[i].fd >= 0)
            return true;
    return false;
}

void clients_let_leave(clients_t *clients)
{
    for (size_t i = 0; i < clients->count; i++) {
        if (clients->items[i].closing)
            relay_send(clients->items[i].fd, RELAY_LEAVE, 0);
        clients->items[i].closing = false;
    }
}

static bool is_at_work(const client_t *client, bool expected)
{
    return client->stopping || (expected && client->asking);
}

bool clients_at_work(const clients_t *clients, bool expected)
{
    for (size_t i = 0; i < clients->count; i++)
        if (is_at_work(&clients->items[i], expected) && proc_status(clients->items[i].pid).alive)
            return true;
    return false;
}

bool clients_leader_saving(const clients_t *clients, bool expected)
{
    for (size_t i = 0; i < clients->count; i++)
        if (clients->items[i].leader && is_at_work(&clients->items[i], expected))
            return true;
    return false;
}

bool clients_leader_unsaved(const clients_t *clients)
{
    return !clients->saved && clients_leader_saving(clients, false);
}

void clients_signal(const clients_t *clients, int number)
{
    for (size_t i = 0; i < clients->count; i++)
        if (clients->items[i].fd >= 0 && clients->items[i].asking && clients->items[i].pid > 0)
            kill(clients->items[i].pid, number);
}
