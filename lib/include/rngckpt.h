/* librngckpt: every rank's random state in one manifest, restored by global rank.
 *
 * Calls return 0 on success. Otherwise they return an rngckpt_code and, if `err` is not NULL, fill it.
 * A collective call must be made by every rank, in the same order, and gives every rank the same verdict.
 * A context belongs to the process that opened it and to one thread at a time. Contexts with different names may be
 * used in several threads at once, unless they exchange over PMIx: such calls are refused with RNGCKPT_ERR_USAGE if
 * they overlap, or come in different orders on different ranks. */
#ifndef RNGCKPT_H
#define RNGCKPT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RNGCKPT_API __attribute__((visibility("default")))

#define RNGCKPT_ANY_STEP (-1)
#define RNGCKPT_SEED_SIZE 32

enum rngckpt_code {
    RNGCKPT_OK = 0,
    RNGCKPT_NONE = 1,           /* there is nothing to resume from */
    RNGCKPT_ERR_USAGE = 2,      /* a bad argument or environment variable */
    RNGCKPT_ERR_MEMORY = 3,     /* an allocation failed */
    RNGCKPT_ERR_IO = 4,         /* a file could not be read or written */
    RNGCKPT_ERR_DAMAGED = 5,    /* a manifest or a mark is cut, altered or malformed */
    RNGCKPT_ERR_VERSION = 6,    /* it needs a newer rng-ckpt */
    RNGCKPT_ERR_LIMIT = 7,      /* it is past a stated limit */
    RNGCKPT_ERR_STEP = 8,       /* it is for another step, or the ranks are at different steps */
    RNGCKPT_ERR_WORLD_SIZE = 9, /* it was saved by another number of ranks */
    RNGCKPT_ERR_GENERATOR = 10, /* a generator is missing, is of another kind, or refused its state */
    RNGCKPT_ERR_EXCHANGE = 11,  /* the ranks cannot reach each other; later collective calls fail at once */
    RNGCKPT_ERR_TIMEOUT = 12,   /* a rank did not arrive in time; later collective calls fail at once */
    RNGCKPT_ERR_BUSY = 13,      /* another live context writes under this name in this directory */
    RNGCKPT_ERR_INEXACT = 14    /* the resume is not exact, and RNGCKPT_STRICT is set */
};

typedef struct rngckpt_error {
    int code;
    int rank;        /* where it failed, or -1 if that is unknown or no rank in particular */
    char text[1024]; /* what failed and what to do */
} rngckpt_error_t;

typedef struct rngckpt_context rngckpt_t;

/* ---- Opening. Each table begins with its own size, and a zero member means the default. ---- */

typedef struct rngckpt_buffer {
    const void *data;
    size_t size;
} rngckpt_buffer_t;

/* The caller's own way between ranks, such as MPI or torch.distributed. Both functions return 0, or non-zero with
 * `err->text` set. What they hand back must stay valid until the next call of either. They enforce their own time
 * limit. */
typedef struct rngckpt_exchange {
    size_t size;
    const char *name; /* recorded in the manifest */
    void *arg;
    uint32_t rank;
    uint32_t world_size;
    /* On rank 0, point all[r] at rank r's `mine`. Elsewhere `all` is NULL. */
    int (*gather)(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *err);
    /* On rank r, point `mine` at rank 0's all[r]. Only rank 0 has `all`. */
    int (*scatter)(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *err);
} rngckpt_exchange_t;

enum rngckpt_flag {
    RNGCKPT_SINGLE = 1,     /* this process is a group of its own, whatever launched it */
    RNGCKPT_TRY_PMIX = 2,   /* with `exchange`: start on PMIx if every rank finds that PMIx has the same ranks */
    RNGCKPT_RESIZE = 4,     /* as RNGCKPT_RESIZE=1: accept a manifest from another number of ranks */
    RNGCKPT_NO_SIGNALS = 8, /* no signal handler is installed; the caller uses rngckpt_request_stop */
    RNGCKPT_TRY_DIRECT = 16 /* with a slow `exchange`: use it only to connect the ranks over TCP, if they can be */
};

typedef struct rngckpt_options {
    size_t size;
    const char *dir;                    /* default: RNGCKPT_DIR, else none */
    const char *name;                   /* tells apart programs that share `dir`; default: RNGCKPT_NAME */
    const rngckpt_exchange_t *exchange; /* copied; default: PMIx, or without it a meeting in `dir` */
    double timeout;                     /* seconds to wait for other ranks; default: RNGCKPT_TIMEOUT, else 600 */
    uint64_t flags;                     /* rngckpt_flag values */
    /* Receives what the user must know although the call succeeds. Default: a line on standard error. */
    void (*warn)(void *arg, const char *text);
    void *warn_arg;
    /* On rank 0, receives `warn_arg` and the verdict on a resume; `fine` is 0 for "not exact". Default: standard error.
     */
    void (*verdict)(void *arg, int fine, const char *text);
} rngckpt_options_t;

typedef struct rngckpt_info {
    uint32_t rank;
    uint32_t world_size;
    uint32_t restart;      /* how often Slurm has requeued the job */
    uint32_t lenient;      /* 1 under RNGCKPT_ON_MISMATCH=warn */
    double timeout;        /* seconds */
    const char *dir;       /* absolute, or NULL */
    const char *name;      /* never NULL */
    const char *exchange;  /* the one that the last collective call used */
    uint32_t connected;    /* 1 if this process holds a PMIx connection: see rngckpt_disconnect */
    const char *last_save; /* its id, or "" */
} rngckpt_info_t;

/* The release, such as "0.2.0". */
RNGCKPT_API const char *rngckpt_version(void);

/* Make a context. Not collective: it reaches no other rank. `opts` may be NULL. Returns NULL on failure. */
RNGCKPT_API rngckpt_t *rngckpt_open(const rngckpt_options_t *opts, rngckpt_error_t *err);

/* Store the last mark, and free the context. After a stop and a save it waits for the other ranks, and the job is
 * requeued. NULL is allowed. In a forked child it only frees memory. */
RNGCKPT_API void rngckpt_close(rngckpt_t *ctx);

/* Facts about the context, valid until the next call on it. */
RNGCKPT_API const rngckpt_info_t *rngckpt_info(rngckpt_t *ctx);

/* End this process's PMIx connection. exit() does so by itself; call this before _exit() or exec(), or Slurm kills
 * the whole step. No collective call over PMIx, and no MPI_Init, can follow. */
RNGCKPT_API void rngckpt_disconnect(void);

/* ---- Registering. A name is 1 to 255 bytes of UTF-8, and is used once in a context. ---- */

/* A generator whose state is reached through functions. They return 0, or non-zero with `err->text` set. */
typedef struct rngckpt_generator {
    size_t size;
    const char *kind; /* names the layout of the state; a restore refuses another kind */
    /* `*size` comes in as the room in `state` and goes out as the state's size. Write only if it fits; the call is
     * then repeated with enough room. It must draw no number. */
    int (*get)(void *arg, void *state, size_t *size, rngckpt_error_t *err);
    int (*set)(void *arg, const void *state, size_t size, rngckpt_error_t *err);
    /* Optional: start a new stream from RNGCKPT_SEED_SIZE bytes, on a rank that a resized job has gained. */
    int (*seed)(void *arg, const uint8_t *seed, rngckpt_error_t *err);
} rngckpt_generator_t;

/* Register `size` bytes at `state`, which hold no pointer. The memory is borrowed until rngckpt_close. */
RNGCKPT_API int rngckpt_add_bytes(rngckpt_t *ctx, const char *name, void *state, size_t size, rngckpt_error_t *err);

/* Register a generator. The table and its kind are copied; `arg` is borrowed until rngckpt_close. */
RNGCKPT_API int rngckpt_add_generator(rngckpt_t *ctx, const char *name, const rngckpt_generator_t *generator, void *arg,
                                      rngckpt_error_t *err);

/* Register glibc's generator behind rand() and random(), as "libc.random". */
RNGCKPT_API int rngckpt_add_random(rngckpt_t *ctx, rngckpt_error_t *err);

/* Register the generator behind drand48(), lrand48() and mrand48(), as "libc.drand48". */
RNGCKPT_API int rngckpt_add_drand48(rngckpt_t *ctx, rngckpt_error_t *err);

/* ---- Saving and restoring. A step is 0 to 2^53. Only rank 0's `checkpoint` is used. ---- */

/* Write every rank's states to `<checkpoint>.rng.json`, or to `rng.json` if `checkpoint` is a directory. With NULL
 * the manifest goes in the job's directory. Collective. Put the checkpoint in place afterwards, by a rename. */
RNGCKPT_API int rngckpt_save(rngckpt_t *ctx, const char *checkpoint, int64_t step, rngckpt_error_t *err);

/* Find the last save whose checkpoint was written and whose manifest verifies. `checkpoint` gets its path, or "" for
 * a save made with NULL; it and `step` may be NULL. Returns RNGCKPT_NONE on a first run, and with a warning if
 * all checkpoints were deleted. If one has lost its manifest and none is complete, RNGCKPT_ERR_DAMAGED. Collective. */
RNGCKPT_API int rngckpt_latest(rngckpt_t *ctx, char *checkpoint, size_t size, int64_t *step, rngckpt_error_t *err);

/* Set every registered generator to its state at `step` (or RNGCKPT_ANY_STEP) of `checkpoint` (NULL or "" for the
 * job's directory). Returns RNGCKPT_NONE if it has no manifest. Collective. On failure no generator has changed, on
 * any rank. Under RNGCKPT_ON_MISMATCH=warn a missing or unfit manifest is a warning, and the call returns 0. */
RNGCKPT_API int rngckpt_restore(rngckpt_t *ctx, const char *checkpoint, int64_t step, rngckpt_error_t *err);

/* As rngckpt_save, for a caller that stores the manifest inside its checkpoint. Rank 0 gets the JSON text, valid
 * until the next call on the context; other ranks get NULL. */
RNGCKPT_API int rngckpt_save_memory(rngckpt_t *ctx, int64_t step, rngckpt_buffer_t *manifest, rngckpt_error_t *err);

/* As rngckpt_restore, from JSON text. Only rank 0's is read. */
RNGCKPT_API int rngckpt_restore_memory(rngckpt_t *ctx, const void *manifest, size_t size, int64_t step,
                                       rngckpt_error_t *err);

/* After a restore: the RNGCKPT_SEED_SIZE bytes from which this rank should seed what it registered as bytes, if a
 * resized job has gained it. Otherwise NULL. */
RNGCKPT_API const uint8_t *rngckpt_new_rank_seed(const rngckpt_t *ctx);

/* ---- Checking a resume. Rank 0 gives one verdict on each: verified, not exact, or unchecked. ---- */

/* Name some data of this step, such as its result. In the five steps after a save it is digested, together with the
 * registered states, and kept in the job's directory; in other steps the call does nothing. A resume that repeats those
 * steps compares them. Collective: all ranks call it in the same steps, and they talk only in those that are repeated.
 * Returns RNGCKPT_ERR_INEXACT if they differ and RNGCKPT_STRICT is set. */
RNGCKPT_API int rngckpt_fingerprint(rngckpt_t *ctx, int64_t step, const char *name, const void *data, size_t size,
                                    rngckpt_error_t *err);

/* ---- Marks: each rank at its own pace. None of these calls is collective. ---- */

/* Copy the registered states to memory that outlives the task. The plugin stores the last complete mark in the job's
 * directory however the task ends. */
RNGCKPT_API int rngckpt_mark(rngckpt_t *ctx, int64_t step, rngckpt_error_t *err);

/* Write the last mark to the job's directory now, so that it survives the loss of the node. */
RNGCKPT_API int rngckpt_store_mark(rngckpt_t *ctx, rngckpt_error_t *err);

/* Set every registered generator from this rank's last complete mark, and `step` to the mark's. Returns RNGCKPT_NONE if
 * there is no mark, or if it is older than what rngckpt_restore has set. On failure no generator has changed. */
RNGCKPT_API int rngckpt_restore_mark(rngckpt_t *ctx, int64_t *step, rngckpt_error_t *err);

/* ---- Stopping on a signal. ---- */

/* Call once in each turn of the loop. After any rank has had the stop signal (RNGCKPT_SIGNAL, default USR1),
 * `*stop` becomes 1 on all ranks in the same turn: save, close and exit, and the job is requeued. Collective, but
 * ranks talk only about twice a second (RNGCKPT_STOP_INTERVAL). */
RNGCKPT_API int rngckpt_should_stop(rngckpt_t *ctx, int *stop, rngckpt_error_t *err);

/* The stop signals that RNGCKPT_SIGNAL names: bit N - 1 stands for signal N. It needs no context. */
RNGCKPT_API int rngckpt_stop_signals(uint64_t *signals, rngckpt_error_t *err);

/* Act as if this rank had had the stop signal. Safe in a signal handler. */
RNGCKPT_API void rngckpt_request_stop(rngckpt_t *ctx);

/* ---- For bindings to other languages. ---- */

/* Set `*everywhere` to 1 if `fact` is non-zero on every rank, and otherwise to 0. Collective. */
RNGCKPT_API int rngckpt_all(rngckpt_t *ctx, int fact, int *everywhere, rngckpt_error_t *err);

/* Give every rank the `data` of rank 0, valid until the next call on the context. Collective. */
RNGCKPT_API int rngckpt_broadcast(rngckpt_t *ctx, const void *data, size_t size, rngckpt_buffer_t *first,
                                  rngckpt_error_t *err);

/* Have the next collective call gather a copy of this message on rank 0, which costs no round of its own. Of the
 * calls to rngckpt_should_stop, only those in which the ranks talk count. An empty message is not sent. */
RNGCKPT_API void rngckpt_send(rngckpt_t *ctx, const void *data, size_t size);

/* On rank 0: take the oldest of the gathered messages, valid until the next call on the context. Those of one call
 * come in the order of the ranks, and are dropped if a rank had failed. Returns 1, or 0 if none is left. */
RNGCKPT_API int rngckpt_receive(rngckpt_t *ctx, uint32_t *rank, rngckpt_buffer_t *message);

/* 1 if a restore that failed with `code` is only a warning, because of RNGCKPT_ON_MISMATCH=warn. */
RNGCKPT_API int rngckpt_forgives(const rngckpt_t *ctx, int code);

#ifdef __cplusplus
}
#endif

#endif
