#include "exchange/tcp/rendezvous.h"

#include "base/text.h"
#include "exchange/parts.h"
#include "exchange/tcp/handshake.h"
#include "exchange/tcp/socket.h"

#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* Sent without the unused end of `host`. */
typedef struct {
    uint16_t port;
    char host[256];
} address_t;

typedef struct {
    secret_t secret;
    address_t parent;
} invitation_t;

typedef struct {
    uint32_t world_size;
    bytes_t invitations;
} host_t;

static int invite(void *arg, const rngckpt_buffer_t *addresses, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    host_t *host = arg;
    secret_t secret;
    if (getrandom(&secret, sizeof secret, 0) != sizeof secret)
        return error_errno(err, "cannot get random bytes from the system");
    for (uint32_t rank = 0; rank < host->world_size; rank++) {
        rngckpt_buffer_t parent = addresses[direct_parent_of(rank, host->world_size)];
        size_t begun = parts_begin(&host->invitations);
        bytes_add(&host->invitations, &secret, sizeof secret);
        bytes_add(&host->invitations, parent.data, parent.size);
        parts_end(&host->invitations, begun);
    }
    rngckpt_buffer_t rest = bytes_view(&host->invitations);
    return !host->invitations.failed && parts_take(&rest, host->world_size, replies) ? 0 : error_memory(err);
}

int rendezvous(channel_t *channel, direct_t *direct, double seconds, rngckpt_error_t *err)
{
    char own_host[sizeof((address_t){0}.host)] = "";
    const char *chosen = env_text("RNGCKPT_ADDRESS");
    address_t address = {0};
    host_t host = {.world_size = direct->world_size};
    round_t round = {.purpose = PURPOSE_CONNECT, .decide = invite, .arg = &host};
    int listener = -1;
    gethostname(own_host, sizeof own_host - 1);
    if (direct->child_count) {
        listener = socket_listen(&address.port);
        if (listener < 0)
            (void)error_errno(err, "cannot listen on a TCP port");
        text_format(address.host, sizeof address.host, "%s", chosen ? chosen : own_host);
        round.request = (rngckpt_buffer_t){&address, offsetof(address_t, host) + strlen(address.host)};
    }
    if (round_run(channel, &round, err) == 0) {
        invitation_t invitation = {0};
        memcpy(&invitation, round.reply.data,
               round.reply.size < sizeof invitation ? round.reply.size : sizeof invitation - 1);
        const char *parent = strcmp(invitation.parent.host, own_host) == 0 ? "127.0.0.1" : invitation.parent.host;
        /* Ranks that fail at once wait in the next round for those that do not. */
        double timeout = direct->timeout / 2 < seconds ? direct->timeout / 2 : seconds;
        handshake_run(direct, listener, parent, invitation.parent.port, &invitation.secret, timeout, err);
        round_run(channel, &(round_t){.purpose = PURPOSE_CONNECT}, err);
    }
    if (listener >= 0)
        close(listener);
    bytes_free(&host.invitations);
    if (err->code)
        direct_close(direct, true);
    return err->code;
}
