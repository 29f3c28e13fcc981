/* Slurm's PMIx server offers little but the collecting fence, so every share is one: put, commit, fence, get.
 *
 * Each share has a key of its own, and no key is ever put again: a get can then return the old value with success, and
 * PMIx 4 loses other keys when a value changes its size. The price is that the server resends all keys at each fence
 * and frees nothing, so its memory grows with the square of the number of shares. The fence has no PMIX_TIMEOUT, which
 * puts the server's later fences out of step; we time the wait ourselves. */
#include "exchange/pmix/link.h"

#include "base/deadline.h"
#include "base/text.h"
#include "exchange/pmix/sequence.h"

#include <dlfcn.h>
#include <pmix.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    COST_FACTOR = 3,          /* slurmstepd keeps about this many times the bytes of each fence */
    SERVER_BYTES_PER_KEY = 48 /* what a rank's key adds to each fence even when it is empty */
};

static struct {
    __typeof__(PMIx_Init) *init;
    __typeof__(PMIx_Finalize) *finalize;
    __typeof__(PMIx_Put) *put;
    __typeof__(PMIx_Commit) *commit;
    __typeof__(PMIx_Fence_nb) *fence_nb;
    __typeof__(PMIx_Get) *get;
    __typeof__(PMIx_Error_string) *error_string;
} api;

static struct {
    pid_t owner; /* a forked child must leave the connection alone */
    bool ended;
    bool fencing; /* a fence was given up on, and PMIx still holds what follows */
    pmix_proc_t self;
    pmix_proc_t all;
    pmix_info_t collect;
    sem_t fenced;
    pmix_status_t fence_status;
    uint32_t world_size;
    uint32_t local_size;
    uint32_t turn;
    uint64_t round;
    uint64_t live; /* the bytes of all values so far */
    uint64_t cost;
} session;

typedef struct {
    char text[40];
} name_t;

static name_t key(uint64_t round)
{
    name_t name;
    text_format(name.text, sizeof name.text, "rng.%x.%llx", session.turn, (unsigned long long)round);
    return name;
}

static void *open_library(void)
{
    /* A copy that MPI has loaded comes first: two clients in one process cannot both connect. */
    const char *chosen = env_text("RNGCKPT_PMIX_LIBRARY");
    void *library = dlopen(chosen ? chosen : "libpmix.so.2", RTLD_NOW | (chosen ? 0 : RTLD_NOLOAD));
    if (!library && !chosen)
        library = dlopen(PMIX_LIBDIR "/libpmix.so.2", RTLD_NOW);
    if (!library && !chosen)
        library = dlopen("libpmix.so.2", RTLD_NOW);
    return library;
}

int pmix_link_load(rngckpt_error_t *err)
{
    if (api.error_string)
        return 0;
    void *library = open_library();
    const struct {
        const char *name;
        void *function;
    } symbols[] = {
        {"PMIx_Init", &api.init},
        {"PMIx_Finalize", &api.finalize},
        {"PMIx_Put", &api.put},
        {"PMIx_Commit", &api.commit},
        {"PMIx_Fence_nb", &api.fence_nb},
        {"PMIx_Get", &api.get},
        {"PMIx_Error_string", &api.error_string},
    };
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        void *address = library ? dlsym(library, symbols[i].name) : NULL;
        if (!address)
            return error_set(err, RNGCKPT_ERR_EXCHANGE,
                             "cannot load PMIx (%s); install it, or set RNGCKPT_PMIX_LIBRARY to its path", dlerror());
        memcpy(symbols[i].function, &address, sizeof address);
    }
    return 0;
}

bool pmix_link_connected(void)
{
    return session.owner == getpid() && !session.ended;
}

void rngckpt_disconnect(void)
{
    if (!pmix_link_connected())
        return;
    session.ended = true;
    api.finalize(NULL, 0);
}

static int failed(const char *action, pmix_status_t status, rngckpt_error_t *err)
{
    return error_set(err, RNGCKPT_ERR_EXCHANGE, "PMIx could not %s (%s)", action, api.error_string(status));
}

/* PMIx's own macros for this call functions that differ between its releases. */
static void release(pmix_value_t *value)
{
    if (value && value->type == PMIX_BYTE_OBJECT)
        free(value->data.bo.bytes);
    free(value);
}

static pmix_status_t get_count(const char *attribute, uint32_t *count)
{
    pmix_value_t *value = NULL;
    pmix_status_t status = api.get(&session.all, attribute, NULL, 0, &value);
    if (status == PMIX_SUCCESS)
        *count = value->data.uint32;
    release(value);
    return status;
}

static int start(rngckpt_error_t *err)
{
    pmix_status_t status = api.init(&session.self, NULL, 0);
    if (status != PMIX_SUCCESS)
        return failed("connect to its server", status, err);
    session.owner = getpid();
    (void)atexit(rngckpt_disconnect);
    sem_init(&session.fenced, 0, 0);
    session.all = session.self;
    session.all.rank = PMIX_RANK_WILDCARD;
    session.collect = (pmix_info_t){.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .data.flag = true}};

    session.turn = sequence_take(session.self.nspace, session.self.rank);
    get_count(PMIX_LOCAL_SIZE, &session.local_size);
    status = get_count(PMIX_JOB_SIZE, &session.world_size);
    return status == PMIX_SUCCESS ? 0 : failed("tell the number of ranks", status, err);
}

int pmix_link_connect(uint32_t *rank, uint32_t *world_size, rngckpt_error_t *err)
{
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER; /* contexts may be opened in several threads */
    pthread_mutex_lock(&starting);
    bool failure = !session.owner && (pmix_link_load(err) || start(err));
    *rank = session.self.rank;
    *world_size = session.world_size;
    pthread_mutex_unlock(&starting);
    return failure ? err->code : 0;
}

static void on_fenced(pmix_status_t status, void *arg)
{
    (void)arg;
    session.fence_status = status;
    sem_post(&session.fenced);
}

static bool wait_for_fence(double timeout)
{
    deadline_t deadline = deadline_in(timeout);
    for (int slice; (slice = deadline_slice(&deadline));) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        long nanoseconds = until.tv_nsec + slice * 1000000L;
        until = (struct timespec){until.tv_sec + nanoseconds / 1000000000L, nanoseconds % 1000000000L};
        if (sem_timedwait(&session.fenced, &until) == 0)
            return true;
    }
    return false;
}

static int fence(double timeout, rngckpt_error_t *err)
{
    pmix_status_t status = api.fence_nb(&session.all, 1, &session.collect, 1, on_fenced, NULL);
    if (status == PMIX_SUCCESS && !wait_for_fence(timeout))
        return error_set(
            err, RNGCKPT_ERR_TIMEOUT,
            "not all %u ranks arrived within %g s; every rank must make the call, or raise RNGCKPT_TIMEOUT",
            session.world_size, timeout);
    if (status == PMIX_SUCCESS)
        status = session.fence_status;
    if (status == PMIX_ERR_TIMEOUT)
        return error_set(err, RNGCKPT_ERR_TIMEOUT,
                         "not all %u ranks arrived in Slurm's time; every rank must make the call, or raise "
                         "SLURM_PMIX_TIMEOUT",
                         session.world_size);
    return status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED ? 0 : failed("reach all ranks", status, err);
}

int pmix_link_share(const bytes_t *value, double timeout, rngckpt_error_t *err)
{
    if (!pmix_link_connected() || session.fencing)
        return error_set(err, RNGCKPT_ERR_EXCHANGE, "PMIx is out of use after a failure, a fork or a disconnect");
    if (session.round++ == 0)
        sequence_await(session.self.nspace, session.turn, session.local_size, timeout);
    session.fencing = true;
    if (value->failed)
        return error_memory(err);
    session.live += (uint64_t)SERVER_BYTES_PER_KEY * session.world_size;
    session.cost += COST_FACTOR * session.live;
    /* The NUL goes along, because PMIx does not keep an empty value. */
    pmix_value_t object = {.type = PMIX_BYTE_OBJECT, .data.bo = {value->size ? value->data : "", value->size + 1}};
    pmix_status_t status = api.put(PMIX_GLOBAL, key(session.round).text, &object);
    if (status == PMIX_SUCCESS)
        status = api.commit();
    if (status != PMIX_SUCCESS)
        return failed("send", status, err);
    if (fence(timeout, err))
        return err->code;
    session.fencing = false;
    return 0;
}

int pmix_link_read(uint32_t rank, bytes_t *out, rngckpt_error_t *err)
{
    pmix_proc_t peer = session.self;
    pmix_value_t *value = NULL;
    peer.rank = rank;
    pmix_status_t status = api.get(&peer, key(session.round).text, NULL, 0, &value);
    if (status == PMIX_SUCCESS && (value->type != PMIX_BYTE_OBJECT || !value->data.bo.size))
        status = PMIX_ERR_TYPE_MISMATCH;
    if (status == PMIX_SUCCESS) {
        bytes_add(out, value->data.bo.bytes, value->data.bo.size - 1);
        session.live += value->data.bo.size;
        session.cost += COST_FACTOR * value->data.bo.size;
    }
    release(value);
    if (status != PMIX_SUCCESS)
        return failed("fetch a rank's message", status, err);
    return out->failed ? error_memory(err) : 0;
}

void pmix_link_token(char *token, size_t size)
{
    text_format(token, size, "%.64s.%s", session.self.nspace, key(session.round).text);
}

/* The round's two fences, and the six that it takes to leave PMIx, all carry it. */
uint64_t pmix_link_allowance(void)
{
    const uint64_t budget = UINT64_C(80) << 20;
    const uint64_t copies = 8 * (uint64_t)COST_FACTOR;
    uint64_t committed = session.cost + copies * session.live;
    return session.world_size && committed < budget ? (budget - committed) / copies / session.world_size : 0;
}
