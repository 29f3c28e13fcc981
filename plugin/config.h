/* The arguments after rng_ckpt.so in plugstack.conf. Uses nothing of Slurm. */
#ifndef RNGCKPT_PLUGIN_CONFIG_H
#define RNGCKPT_PLUGIN_CONFIG_H

#include "base/error.h"

#include <stdbool.h>

/* The strings point into the arguments. */
typedef struct {
    const char *dir; /* the pattern when the user names none */
    bool on_by_default;
    const char *default_partitions; /* names joined by commas, whose jobs have it on by default; or NULL */
    const char *default_accounts;
    bool marks;
    bool pmix;  /* whether the flag turns PMIx on */
    bool relay; /* whether the flag gives tasks a relay */
    uint32_t idle_requeues;
    bool python;           /* whether tasks get the shim on PYTHONPATH */
    const char *timeout;   /* tasks' RNGCKPT_TIMEOUT unless they set one, or NULL */
    double helper_timeout; /* for all helpers of a step on a node together */
    const char *helper;
    const char *shim;
} config_t;

/* An argument that is unknown or has a bad value goes to `complain`, which may be NULL, and is otherwise ignored. */
config_t config_parse(int argc, char *const *argv, const warner_t *complain);

/* Whether it is on by default for any job. */
bool config_has_default(const config_t *config);

/* Whether that default is not limited to other partitions and accounts than these, either of which may be NULL. */
bool config_default_covers(const config_t *config, const char *partition, const char *account);

#endif
