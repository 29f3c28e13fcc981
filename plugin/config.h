/* The arguments after rng_ckpt.so in plugstack.conf. Uses nothing of Slurm. */
#ifndef RNGCKPT_PLUGIN_CONFIG_H
#define RNGCKPT_PLUGIN_CONFIG_H

#include "base/error.h"

#include <stdbool.h>

/* The strings point into the arguments. */
typedef struct {
    const char *dir; /* the pattern when the user names none */
    bool on_by_default;
    bool python;         /* whether tasks get the shim on PYTHONPATH */
    const char *timeout; /* tasks' RNGCKPT_TIMEOUT unless they set one, or NULL */
    double helper_timeout;
    const char *helper;
    const char *shim;
} config_t;

/* An argument that is unknown or has a bad value goes to `complain`, which may be NULL, and is otherwise ignored. */
config_t config_parse(int argc, char *const *argv, const warner_t *complain);

#endif
