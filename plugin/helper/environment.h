/* The helper's environment: a few of the job's variables, copied as they are, and the site's settings. */
#ifndef RNGCKPT_PLUGIN_HELPER_ENVIRONMENT_H
#define RNGCKPT_PLUGIN_HELPER_ENVIRONMENT_H

#include "base/bytes.h"
#include "config.h"
#include "pattern.h"

enum {
    HELPER_VARIABLES_MAX = 24
};

typedef struct {
    bytes_t texts[HELPER_VARIABLES_MAX];
    const char *list[HELPER_VARIABLES_MAX + 1];
    size_t count;
} helper_environment_t;

void helper_environment_make(helper_environment_t *environment, const config_t *config, lookup_f *lookup, void *arg);
void helper_environment_free(helper_environment_t *environment);

#endif
