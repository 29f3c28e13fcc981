/* The context behind rngckpt_t, shared by the files that make up the public calls. */
#ifndef RNGCKPT_CONTEXT_H
#define RNGCKPT_CONTEXT_H

#include "check/state.h"
#include "exchange/group.h"
#include "generators/registry.h"
#include "manifest/entry.h"
#include "settings/settings.h"
#include "stop/state.h"
#include "store/mark_slots.h"
#include "store/recorder.h"
#include "store/sidecar.h"

#include <unistd.h>

struct rngckpt_context {
    settings_t settings;
    rngckpt_info_t info;
    pid_t owner;
    group_t group;
    registry_t registry;
    rngckpt_error_t pending; /* fails the next collective call */
    bytes_t outbox;          /* the messages that go with it */

    states_t put;
    uint64_t saves;
    save_t last_save;
    bytes_t text; /* this rank's entry, then the manifest that is handed out */
    recorder_t recorder;
    bool swept; /* of the temporary files of earlier runs */

    bool looked; /* rngckpt_latest has told of any loss */
    bool begun;  /* it has restored, or said that it starts from nothing */
    int64_t restored_step;
    stamp_t foreign; /* the checkpoint that a restore found, which this run did not write */
    entry_t fetched;
    rngckpt_entry_t handed;
    bool new_rank;
    digest_t seed;

    mark_slots_t slots;
    int mark_lock;
    stop_t stop;
    check_t check;
};

/* Start a public call: clear `err`, and refuse a NULL context or one from another process. */
static inline int context_enter(const rngckpt_t *ctx, rngckpt_error_t *err)
{
    error_clear(err);
    if (!ctx)
        return error_set(err, RNGCKPT_ERR_USAGE, "the context is NULL; check the result of rngckpt_open");
    if (ctx->owner != getpid())
        return error_set(err, RNGCKPT_ERR_USAGE, "a forked child cannot use its parent's context");
    return 0;
}

/* A round that also carries what rngckpt_fail, rngckpt_put and rngckpt_send have left. */
int context_round(rngckpt_t *ctx, round_t *round, rngckpt_error_t *err);

int context_need_dir(const rngckpt_t *ctx, const char *what, rngckpt_error_t *err);

/* The manifests of `checkpoint`, or for NULL and "" those in the job's directory. */
int context_sidecar(const rngckpt_t *ctx, const char *checkpoint, sidecar_t *sidecar, rngckpt_error_t *err);
int context_check_step(int64_t step, rngckpt_error_t *err);

#endif
