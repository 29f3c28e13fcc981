/* Finding the newest complete checkpoint from a job's record of saves. */
#ifndef RNGCKPT_STORE_SEARCH_H
#define RNGCKPT_STORE_SEARCH_H

#include "base/path.h"
#include "manifest/head.h"

/* The folder of the job's directory whose checkpoints are removed when the job completes. */
#define PERIODIC_FOLDER "periodic"

/* What became of the saves that were newer than the one found, from the mildest. */
typedef enum {
    LOSS_NONE,
    LOSS_UNSURE,  /* a checkpoint has no states, but may never have had any */
    LOSS_DELETED, /* a checkpoint is gone from its folder */
    LOSS_FOLDER,  /* so is the folder */
    LOSS_STATES,  /* a checkpoint is there, but its manifest is not, or it belongs to the original of a copy */
    LOSS_DAMAGE
} loss_t;

typedef struct {
    path_t checkpoint; /* "" for a manifest in the directory */
    path_t manifest;
    head_t head;
    loss_t loss;           /* the worst; this and `cause` are set whatever the search returns */
    rngckpt_error_t cause; /* the newest of that kind */
} found_t;

/* What the user would resume from: the checkpoint, or the manifest if that is all there is. */
static inline const char *found_path(const found_t *found)
{
    return found->checkpoint.text[0] ? found->checkpoint.text : found->manifest.text;
}

/* Warns when it passes over a newer save, unless its checkpoint was simply deleted. If none is complete it returns
 * RNGCKPT_ERR_DAMAGED from LOSS_STATES on, and otherwise RNGCKPT_NONE; the text names the loss. */
int search_name(const char *dir, const char *name, const warner_t *warner, found_t *found, rngckpt_error_t *err);

typedef struct {
    const char *run;        /* only the checkpoints of the run with this id count */
    rngckpt_check_f *check; /* may be NULL */
    void *arg;
} search_filter_t;

int search_filtered(const char *dir, const char *name, const search_filter_t *filter, const warner_t *warner,
                    found_t *found, rngckpt_error_t *err);

/* The newest of all the programs that share `dir`. */
int search_dir(const char *dir, const warner_t *warner, found_t *found, rngckpt_error_t *err);

#endif
