#include "exchange/tcp/handshake.h"

#include "exchange/tcp/socket.h"

#include <errno.h>
#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    VISITORS = DIRECT_CHILDREN + 32
};

typedef struct {
    uint32_t rank; /* the child's */
    uint8_t mac[SHA256_DIGEST_SIZE];
} proof_t;

/* Connections that have proved nothing yet. None is waited for, so a silent stranger delays no rank; when the table
 * is full the oldest goes. The last descriptor is the listener. */
typedef struct {
    struct pollfd fds[VISITORS + 1];
    proof_t proofs[VISITORS];
    size_t received[VISITORS];
    size_t next;
} lobby_t;

static proof_t prove(const secret_t *secret, uint8_t role, uint32_t rank)
{
    proof_t proof = {.rank = rank};
    struct hmac_sha256_ctx hmac;
    hmac_sha256_set_key(&hmac, sizeof secret->bytes, secret->bytes);
    hmac_sha256_update(&hmac, sizeof role, &role);
    hmac_sha256_update(&hmac, sizeof rank, (const uint8_t *)&rank);
    hmac_sha256_digest(&hmac, sizeof proof.mac, proof.mac);
    return proof;
}

static bool is_proof(const proof_t *proof, const secret_t *secret, uint8_t role, uint32_t rank)
{
    proof_t expected = prove(secret, role, rank);
    return memeql_sec(proof, &expected, sizeof expected);
}

static bool send_proof(int fd, const secret_t *secret, uint8_t role, uint32_t rank, deadline_t *deadline)
{
    proof_t proof = prove(secret, role, rank);
    return socket_send(fd, (rngckpt_buffer_t){&proof, sizeof proof}, (rngckpt_buffer_t){0}, deadline);
}

static void dismiss(lobby_t *lobby, size_t place)
{
    if (lobby->fds[place].fd >= 0)
        close(lobby->fds[place].fd);
    lobby->fds[place] = (struct pollfd){.fd = -1, .events = POLLIN};
    lobby->received[place] = 0;
}

static void hear(direct_t *direct, lobby_t *lobby, size_t place, const secret_t *secret, deadline_t *deadline)
{
    int fd = lobby->fds[place].fd;
    proof_t *proof = &lobby->proofs[place];
    ssize_t got = recv(fd, (char *)proof + lobby->received[place], sizeof *proof - lobby->received[place], 0);
    lobby->received[place] += got > 0 ? (size_t)got : 0;
    if (got > 0 ? lobby->received[place] < sizeof *proof : got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    for (uint32_t i = 0; got > 0 && i < direct->child_count; i++) {
        peer_t *child = &direct->children[i];
        if (child->fd < 0 && child->rank == proof->rank && is_proof(proof, secret, 'c', child->rank) &&
            send_proof(fd, secret, 'p', child->rank, deadline)) {
            child->fd = fd;
            lobby->fds[place].fd = -1;
        }
    }
    dismiss(lobby, place);
}

static const peer_t *absent_child(const direct_t *direct)
{
    for (uint32_t i = 0; i < direct->child_count; i++)
        if (direct->children[i].fd < 0)
            return &direct->children[i];
    return NULL;
}

static void admit_children(direct_t *direct, int listener, const secret_t *secret, deadline_t *deadline)
{
    lobby_t lobby = {0};
    for (size_t place = 0; place <= VISITORS; place++)
        lobby.fds[place] = (struct pollfd){.fd = place < VISITORS ? -1 : listener, .events = POLLIN};
    while (absent_child(direct) && deadline_poll(deadline, lobby.fds, VISITORS + 1) > 0) {
        for (size_t place = 0; place < VISITORS; place++)
            if (lobby.fds[place].revents)
                hear(direct, &lobby, place, secret, deadline);
        int fd = lobby.fds[VISITORS].revents ? socket_accept(listener) : -1;
        if (fd >= 0) {
            dismiss(&lobby, lobby.next);
            lobby.fds[lobby.next].fd = fd;
            lobby.next = (lobby.next + 1) % VISITORS;
        }
    }
    for (size_t place = 0; place < VISITORS; place++)
        dismiss(&lobby, place);
}

int handshake_run(direct_t *direct, int listener, const char *parent_host, uint16_t parent_port, const secret_t *secret,
                  double timeout, rngckpt_error_t *err)
{
    deadline_t deadline = deadline_in(timeout);
    peer_t *parent = &direct->parent;
    proof_t answer;
    if (direct->rank) {
        parent->fd = socket_connect(parent_host, parent_port, &deadline);
        if (parent->fd < 0 || !send_proof(parent->fd, secret, 'c', direct->rank, &deadline))
            return error_errno(err, "cannot connect to rank %u at %s port %u", parent->rank, parent_host, parent_port);
    }
    admit_children(direct, listener, secret, &deadline);
    const peer_t *absent = absent_child(direct);
    if (absent)
        return error_set(err, RNGCKPT_ERR_IO, "rank %u did not connect within %g s", absent->rank, timeout);
    if (direct->rank && (!socket_receive(parent->fd, &answer, sizeof answer, &deadline) ||
                         !is_proof(&answer, secret, 'p', direct->rank)))
        return error_set(err, RNGCKPT_ERR_IO, "what answers at %s port %u is not rank %u", parent_host, parent_port,
                         parent->rank);
    return 0;
}
