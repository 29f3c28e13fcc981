#include "helper/environment.h"

#include "base/text.h"
#include "helper/arguments.h"
#include "job_dir.h"
#include "variables.h"

#include <string.h>

static void add(helper_environment_t *environment, const char *name, const char *value)
{
    if (!value || strnlen(value, PATH_MAX) == PATH_MAX || environment->count == HELPER_VARIABLES_MAX)
        return;
    bytes_t *text = &environment->texts[environment->count];
    bytes_add_text(text, name);
    bytes_add_text(text, "=");
    bytes_add_text(text, value);
    environment->list[environment->count++] = text->failed ? "" : text->data;
}

void helper_environment_make(helper_environment_t *environment, const config_t *config, lookup_f *lookup, void *arg)
{
    char limit[16];
    const char *timeout = lookup(arg, "RNGCKPT_TIMEOUT");
    *environment = (helper_environment_t){0};
    for (const char *const *name = job_dir_variables; *name; name++)
        add(environment, *name, lookup(arg, *name));
    text_format(limit, sizeof limit, "%u", config->idle_requeues);
    add(environment, HELPER_IDLE_LIMIT, limit);
    add(environment, "RNGCKPT_TIMEOUT", timeout ? timeout : config->timeout);
    add(environment, "SLURM_RESTART_COUNT", lookup(arg, "SLURM_RESTART_COUNT"));
    add(environment, VARIABLE_HETEROGENEOUS, lookup(arg, VARIABLE_HETEROGENEOUS));
    add(environment, VARIABLE_SCRIPT_RELAY, lookup(arg, VARIABLE_SCRIPT_RELAY));
    add(environment, "SLURM_CONF", env_text("SLURM_CONF"));
    add(environment, "PATH", SLURM_BINDIR ":/usr/local/bin:/usr/bin:/bin");
}

void helper_environment_free(helper_environment_t *environment)
{
    for (size_t i = 0; i < environment->count; i++)
        bytes_free(&environment->texts[i]);
}
