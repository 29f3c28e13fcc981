/* The calls of librngckpt that serve only its own Python package. This header is not installed, and any release may
 * change it. The conventions of rngckpt.h hold here too. */
#ifndef RNGCKPT_PRIVATE_H
#define RNGCKPT_PRIVATE_H

#include "rngckpt.h"

/* ---- For bindings and frameworks, whose states are found at each save and set at moments of their own. ---- */

typedef struct rngckpt_state {
    const char *name;
    const char *kind;
    const void *data;
    size_t size;
} rngckpt_state_t;

typedef struct rngckpt_entry {
    int64_t step;
    uint32_t saved_world_size; /* differs from the context's only after a resize */
    size_t count;
    const rngckpt_state_t *states; /* sorted by name; none on a rank that a resized job has gained */
    uint32_t same_job;             /* this Slurm job saved it */
} rngckpt_entry_t;

/* Add a copy of one state to the next save only. If this fails, so does the next collective call. */
RNGCKPT_API int rngckpt_put(rngckpt_t *ctx, const rngckpt_state_t *state, rngckpt_error_t *err);

/* As rngckpt_restore and rngckpt_restore_memory, but only verify this rank's states and hand them over, valid until
 * the next fetch or restore. RNGCKPT_ON_MISMATCH is left to the caller: see rngckpt_forgives. */
RNGCKPT_API int rngckpt_fetch(rngckpt_t *ctx, const char *checkpoint, int64_t step, const rngckpt_entry_t **entry,
                              rngckpt_error_t *err);
RNGCKPT_API int rngckpt_fetch_memory(rngckpt_t *ctx, const void *manifest, size_t size, int64_t step,
                                     const rngckpt_entry_t **entry, rngckpt_error_t *err);

/* Make the next collective call fail on every rank, with RNGCKPT_ERR_GENERATOR and this text. */
RNGCKPT_API void rngckpt_fail(rngckpt_t *ctx, const char *text);

/* A collective call that does nothing else: it fails on every rank if one has called rngckpt_fail. */
RNGCKPT_API int rngckpt_agree(rngckpt_t *ctx, rngckpt_error_t *err);

/* The text to store in place of a manifest when the states could not be saved. Restoring from it gives RNGCKPT_NONE
 * and the reason. Not collective. Valid until the next call on the context. */
RNGCKPT_API int rngckpt_placeholder(rngckpt_t *ctx, const char *reason, rngckpt_buffer_t *manifest,
                                    rngckpt_error_t *err);

/* Note that the last rngckpt_save_memory is about to be written into the torch.save file `checkpoint`, so that
 * rngckpt_latest finds it. Not collective; does nothing except on rank 0 of a context with a directory. */
RNGCKPT_API int rngckpt_record(rngckpt_t *ctx, const char *checkpoint, rngckpt_error_t *err);

/* Say that the program starts from nothing. Rank 0 warns if the job was requeued and has a checkpoint. The first
 * save does this by itself when nothing was restored. Not collective. */
RNGCKPT_API void rngckpt_starting_afresh(rngckpt_t *ctx);

enum rngckpt_poll_flags {
    RNGCKPT_POLL_STOP = 1, /* this rank heeds the stop signal */
    RNGCKPT_POLL_NOW = 2   /* the ranks talk in this very call; give it on all ranks or on none */
};

/* As rngckpt_should_stop, and in the same rounds the ranks share events, whose bits mean what the caller likes. Pass
 * this rank's new ones in `*events`. Each comes back there on every rank in the same call, once. */
RNGCKPT_API int rngckpt_poll(rngckpt_t *ctx, uint32_t flags, uint64_t *events, int *stop, rngckpt_error_t *err);

/* For a loop that cannot make a collective call in each step; call it once in each. Returns 1 once this rank has been
 * asked to stop. The caller then brings the ranks together, and they call rngckpt_poll with both flags, save and close.
 * Not collective. */
RNGCKPT_API int rngckpt_wants_stop(rngckpt_t *ctx);

/* For a worker process that a save still needs after Slurm has sent SIGTERM to the whole task: ignore that signal,
 * unless the process `owner` sends it with sigqueue. Then exit with status 0. */
RNGCKPT_API void rngckpt_shield(int owner);

/* ---- For bindings that follow a training loop, and so check its resumes with no call in the program. ---- */

/* Of two that differ in one step, the earlier is named as the cause. */
enum rngckpt_subject {
    RNGCKPT_BATCH,
    RNGCKPT_GENERATORS,
    RNGCKPT_REGISTERED,
    RNGCKPT_WEIGHTS, /* from here to RNGCKPT_ATTRIBUTE: the state between two steps */
    RNGCKPT_BUFFERS,
    RNGCKPT_PARAMETER_ORDER,
    RNGCKPT_OPTIMIZER,
    RNGCKPT_RATES,
    RNGCKPT_ATTRIBUTE,
    RNGCKPT_DATA,
    RNGCKPT_LOSS,
    RNGCKPT_GRADIENTS,
    RNGCKPT_NEW_WEIGHTS,
    RNGCKPT_BEGINNING /* the inputs of a step; it is stored at once, and compared only if that step never ended */
};

typedef struct rngckpt_digest {
    uint32_t subject;
    const char *name; /* may be "" */
    const void *data; /* the thing itself, or any digest of it */
    size_t size;
} rngckpt_digest_t;

/* What the caller knows against a resume, without comparing. */
enum rngckpt_doubt {
    RNGCKPT_NO_DOUBT,
    RNGCKPT_POSSIBLE, /* the verdict only mentions it */
    RNGCKPT_UNSEEN,   /* at best unchecked */
    RNGCKPT_INTENDED, /* the same, but under RNGCKPT_STRICT as the next */
    RNGCKPT_LIKELY,   /* unchecked if repeated steps are identical, and otherwise not exact */
    RNGCKPT_CERTAIN
};

typedef struct rngckpt_check {
    size_t size;
    int64_t step;
    const rngckpt_digest_t *digests; /* of the state as it is now */
    size_t count;
    uint32_t may_wait; /* the program may still load its model and optimizer, and rngckpt_end_step will be called */
    uint32_t doubt;    /* only rank 0's counts */
    uint32_t doubt_rank;
    const char *reason; /* for the doubt, with its remedy */
} rngckpt_check_t;

/* Add the digests of the state to the next save, as rngckpt_put does. */
RNGCKPT_API int rngckpt_put_digests(rngckpt_t *ctx, const rngckpt_digest_t *digests, size_t count,
                                    rngckpt_error_t *err);

/* Begin to check the resume from the last fetch, once its states are set. Collective. */
RNGCKPT_API int rngckpt_check(rngckpt_t *ctx, const rngckpt_check_t *check, rngckpt_error_t *err);

/* 1 if the present step's fingerprints are wanted. */
RNGCKPT_API int rngckpt_is_checking(const rngckpt_t *ctx);

/* Add a fingerprint to `step`, ahead of the calls of rngckpt_fingerprint there, or with RNGCKPT_ANY_STEP to the step
 * that rngckpt_end_step will end. Of the state between two steps, only that before the first is kept. */
RNGCKPT_API int rngckpt_note(rngckpt_t *ctx, int64_t step, const rngckpt_digest_t *item, rngckpt_error_t *err);

/* End the present step. Steps are counted from the save. Collective, as rngckpt_fingerprint is. */
RNGCKPT_API int rngckpt_end_step(rngckpt_t *ctx, rngckpt_error_t *err);

/* Say that later steps belong to another run. A verdict that is pending is given now. Call it on all ranks. */
RNGCKPT_API void rngckpt_end_checks(rngckpt_t *ctx);

/* ---- For bindings that follow a program in which one rank may save alone. None of these calls is collective. ---- */

/* Store this rank's states in the job's directory as its share of the save `id`, and keep the fingerprints of the next
 * steps. The id is lower-case hexadecimal digits and dashes, and the same on all ranks. A later share replaces an
 * earlier one, and also this rank's entry in a manifest of that id. `steps_since` is how many steps the rank has ended
 * since it had these states. */
RNGCKPT_API int rngckpt_save_apart(rngckpt_t *ctx, const char *id, int64_t step, uint32_t steps_since,
                                   rngckpt_error_t *err);

/* Say that a checkpoint goes with the last share. `reference` may be NULL. It gets the text to store in the checkpoint,
 * valid until the next call on the context. */
RNGCKPT_API int rngckpt_confirm_apart(rngckpt_t *ctx, rngckpt_buffer_t *reference, rngckpt_error_t *err);

/* Once no rank writes another share of `id`. If a checkpoint was saved, rank 0 joins the shares into one manifest, or
 * returns RNGCKPT_NONE if one is missing. If not, each rank removes its own. */
RNGCKPT_API int rngckpt_settle_apart(rngckpt_t *ctx, const char *id, int was_saved, rngckpt_error_t *err);

/* Say that a checkpoint with this manifest or reference is being written into `folder`, or with NULL to an unknown
 * place. A save's shares are removed once all its checkpoints are gone from their folders and from those around them.
 */
RNGCKPT_API int rngckpt_place_apart(rngckpt_t *ctx, const void *text, size_t size, const char *folder,
                                    rngckpt_error_t *err);

/* As rngckpt_fetch_memory, from a manifest or a reference. If only this rank's states cannot be had, the call fails,
 * and `*entry` still tells the step. rngckpt_check may follow either way. */
RNGCKPT_API int rngckpt_fetch_apart(rngckpt_t *ctx, const void *text, size_t size, const rngckpt_entry_t **entry,
                                    rngckpt_error_t *err);

/* ---- For frameworks that resume by themselves. ----
 *
 * A job may hold many runs, and each must find its own checkpoints when the job starts again. A process claims an
 * outer run, and a training loop in it an inner one. Traits tell them apart. No call here is collective but the save.
 */

enum rngckpt_resume {
    RNGCKPT_RESUME_AUTO,
    RNGCKPT_RESUME_NEVER,
    RNGCKPT_RESUME_ALWAYS /* take the nearest run on record, however it differs */
};

/* RNGCKPT_EVERY. With neither seconds nor steps there are no periodic saves. */
typedef struct rngckpt_every {
    double seconds;
    uint32_t steps;
    uint32_t tuned; /* the variable is unset, and `seconds` is only the shortest interval */
} rngckpt_every_t;

typedef struct rngckpt_policy {
    uint32_t site_default; /* rng-ckpt is on only because the site says so */
    uint32_t asked;        /* the flag or the user has named a directory */
    uint32_t resume;       /* RNGCKPT_RESUME */
    rngckpt_every_t every;
    uint32_t rehearsal; /* `rng-ckpt rehearse` runs the program, which is to save once, early, and never again */
    uint32_t strict;    /* RNGCKPT_STRICT */
} rngckpt_policy_t;

/* Read from the environment. */
RNGCKPT_API int rngckpt_policy(rngckpt_policy_t *policy, rngckpt_error_t *err);

/* The seconds from a save that held up training for `stall` seconds to the next. Infinite if the clock brings none. */
RNGCKPT_API double rngckpt_save_interval(const rngckpt_every_t *every, double stall);

/* 1 if saves may hold up training for `stalls` seconds in all, in a process that has trained for `elapsed`. */
RNGCKPT_API int rngckpt_can_afford(double stalls, double elapsed);

/* A run on record is this one if no trait differs. A run that was interrupted, or that came before one, is also known
 * by its position: an outer run in a requeued job, and an inner run whose outer one goes on. Then a trait may differ:
 */
enum rngckpt_kind {
    RNGCKPT_BINDING, /* never */
    RNGCKPT_VARYING, /* unless another run of the job has the new value, as in a sweep; a name that varies never recurs
                      */
    RNGCKPT_DRAWN /* in a requeued job, or if another run has the new value, as when the script has skipped that run */
};

typedef struct rngckpt_trait {
    const char *name;
    const char *value;
    const char *masked; /* the value without what changes at each start, such as the time; NULL for the value */
    uint32_t kind;
    double made; /* when it came to be, as time() has it. A record without the trait differs only if it is older */
} rngckpt_trait_t;

/* Fills in the trait `name`, which a record has and the caller has not given. Returns 0 if that cannot be known yet. */
typedef int rngckpt_probe_f(const char *name, rngckpt_trait_t *trait);

typedef struct rngckpt_traits {
    const rngckpt_trait_t *items;
    size_t count;
    rngckpt_probe_f *probe; /* with NULL, a trait that only the record has differs */
} rngckpt_traits_t;

enum rngckpt_stage {
    RNGCKPT_WORKING,
    RNGCKPT_IDLE, /* an outer run whose inner runs have ended */
    RNGCKPT_ENDED
};

typedef struct rngckpt_runs rngckpt_runs_t;
typedef struct rngckpt_run rngckpt_run_t;

typedef struct rngckpt_run_info {
    const char *id;          /* 32 random hexadecimal digits, the same at every start */
    const char *handle;      /* for claiming inner runs, also from a child process */
    const char *checkpoint;  /* a path in the job's directory for one checkpoint of the run */
    const char *outputs;     /* a file for the names of traits that the run itself changes, each ended by a NUL */
    const char *changed;     /* the traits that differ from the record's, or "" */
    const char *passed_over; /* for a new run: why one on record was not taken, or "" */
    double since;            /* when its traits were recorded */
    uint32_t known;          /* it was on record */
    uint32_t stage;          /* when it was claimed */
    uint32_t requeued;       /* an earlier start of this same Slurm job has had it */
    uint32_t finished;       /* it had trained, and had ended normally when it was last run */
} rngckpt_run_info_t;

/* Read the records of the runs inside the one whose handle is `outer`. For outer runs give NULL there, and their
 * `place`, such as the rank. Returns NULL on failure. */
RNGCKPT_API rngckpt_runs_t *rngckpt_runs_open(const char *outer, const char *place, rngckpt_error_t *err);
RNGCKPT_API void rngckpt_runs_close(rngckpt_runs_t *runs);

/* Take the run on record that these traits fit best, or begin a new one. Taking one needs no room in the directory.
 * Returns NULL on failure. */
RNGCKPT_API rngckpt_run_t *rngckpt_run_claim(rngckpt_runs_t *runs, const rngckpt_traits_t *traits,
                                             rngckpt_error_t *err);

/* Call it once, when an outer run is about to train and all its traits are known. Returns `run` if they still fit.
 * Otherwise `run` is given back and closed, and another is returned. On failure it returns NULL, and `run` stays. */
RNGCKPT_API rngckpt_run_t *rngckpt_run_settle(rngckpt_runs_t *runs, rngckpt_run_t *run, const rngckpt_traits_t *traits,
                                              rngckpt_error_t *err);
RNGCKPT_API const rngckpt_run_info_t *rngckpt_run_info(const rngckpt_run_t *run);

/* Store the run's stage, and those of `more` that its record lacks. `more` may be NULL. */
RNGCKPT_API int rngckpt_run_update(rngckpt_run_t *run, uint32_t stage, const rngckpt_traits_t *more,
                                   rngckpt_error_t *err);
RNGCKPT_API void rngckpt_run_close(rngckpt_run_t *run);

/* As rngckpt_save_memory and rngckpt_record, for a checkpoint of this run. Only rank 0's run counts. What a run
 * records once it has ended stays hidden from rngckpt_latest, which goes on naming the program's own last checkpoint.
 */
RNGCKPT_API int rngckpt_run_save(const rngckpt_run_t *run, rngckpt_t *ctx, int64_t step, rngckpt_buffer_t *manifest,
                                 rngckpt_error_t *err);
RNGCKPT_API int rngckpt_run_record(rngckpt_run_t *run, rngckpt_t *ctx, const char *checkpoint, rngckpt_error_t *err);

/* Say that the run must not resume from this checkpoint after all, until it is recorded again. */
RNGCKPT_API int rngckpt_run_retract(rngckpt_run_t *run, const char *checkpoint, rngckpt_error_t *err);

/* Returns 0 if the checkpoint, whose manifest is good, is damaged elsewhere. */
typedef int rngckpt_check_f(void *arg, const char *checkpoint);

/* As rngckpt_latest, among the run's own checkpoints that pass `check`, which may be NULL. If all are lost or
 * damaged it warns and gives RNGCKPT_NONE, since the program did not ask for them. */
RNGCKPT_API int rngckpt_run_latest(rngckpt_run_t *run, rngckpt_t *ctx, rngckpt_check_f *check, void *arg,
                                   char *checkpoint, size_t size, int64_t *step, rngckpt_error_t *err);

/* 1 if this file from torch.save was saved for any run. */
RNGCKPT_API int rngckpt_has_run(const char *checkpoint);

#endif
