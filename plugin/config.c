#include "config.h"

#include "base/text.h"
#include "pattern.h"
#include "stop/handover.h"

#include <string.h>

static const char *value_of(const char *argument, const char *key)
{
    return text_starts_with(argument, key) && argument[strlen(key)] == '=' ? argument + strlen(key) + 1 : NULL;
}

static int read_switch(const char *value, bool *on, rngckpt_error_t *err)
{
    if (strcmp(value, "on") != 0 && strcmp(value, "off") != 0)
        return error_set(err, RNGCKPT_ERR_USAGE, "use on or off");
    *on = strcmp(value, "on") == 0;
    return 0;
}

static int read_seconds(const char *value, double *seconds, rngckpt_error_t *err)
{
    return text_to_seconds(value, seconds) ? 0 : error_set(err, RNGCKPT_ERR_USAGE, "give a positive number of seconds");
}

static int read_path(const char *value, const char **path, rngckpt_error_t *err)
{
    if (value[0] != '/')
        return error_set(err, RNGCKPT_ERR_USAGE, "give an absolute path");
    *path = value;
    return 0;
}

static int read_names(const char *value, const char **names, rngckpt_error_t *err)
{
    if (!*value || value[0] == ',' || text_ends_with(value, ",") || strstr(value, ",,"))
        return error_set(err, RNGCKPT_ERR_USAGE, "give names, joined by commas");
    *names = value;
    return 0;
}

static int read_count(const char *value, uint32_t *count, rngckpt_error_t *err)
{
    return text_to_u32(value, count) ? 0 : error_set(err, RNGCKPT_ERR_USAGE, "give a number from 0 up");
}

static int read_argument(config_t *config, const char *argument, rngckpt_error_t *err)
{
    path_t pattern;
    double seconds = 0;
    const char *value = value_of(argument, "dir");
    if (value && !pattern_make(&pattern, value, err))
        config->dir = value;
    if (value)
        return err->code;
    value = value_of(argument, "timeout");
    if (value && !read_seconds(value, &seconds, err))
        config->timeout = value;
    if (value)
        return err->code;
    if ((value = value_of(argument, "default")))
        return read_switch(value, &config->on_by_default, err);
    if ((value = value_of(argument, "default_partitions")))
        return read_names(value, &config->default_partitions, err);
    if ((value = value_of(argument, "default_accounts")))
        return read_names(value, &config->default_accounts, err);
    if ((value = value_of(argument, "marks")))
        return read_switch(value, &config->marks, err);
    if ((value = value_of(argument, "pmix")))
        return read_switch(value, &config->pmix, err);
    if ((value = value_of(argument, "relay")))
        return read_switch(value, &config->relay, err);
    if ((value = value_of(argument, "idle_requeues")))
        return read_count(value, &config->idle_requeues, err);
    if ((value = value_of(argument, "python")))
        return read_switch(value, &config->python, err);
    if ((value = value_of(argument, "helper_timeout")))
        return read_seconds(value, &config->helper_timeout, err);
    if ((value = value_of(argument, "helper")))
        return read_path(value, &config->helper, err);
    if ((value = value_of(argument, "shim")))
        return read_path(value, &config->shim, err);
    return error_set(err, RNGCKPT_ERR_USAGE,
                     "the arguments are dir=, default=, default_partitions=, default_accounts=, marks=, pmix=, relay=, "
                     "idle_requeues=, python=, timeout=, helper_timeout=, helper= and shim=");
}

config_t config_parse(int argc, char *const *argv, const warner_t *complain)
{
    config_t config = {.dir = "rng-ckpt-%j",
                       .marks = true,
                       .pmix = true,
                       .relay = true,
                       .idle_requeues = HANDOVER_IDLE_LIMIT,
                       .python = true,
                       .helper_timeout = 30,
                       .helper = HELPER_PATH,
                       .shim = SHIM_DIR};
    for (int i = 0; i < argc; i++) {
        rngckpt_error_t err;
        error_clear(&err);
        if (read_argument(&config, argv[i], &err) && complain)
            warner_say(complain, "ignoring \"%s\" in plugstack.conf: %s", argv[i], err.text);
    }
    return config;
}

bool config_has_default(const config_t *config)
{
    return config->on_by_default || config->default_partitions || config->default_accounts;
}

static bool is_listed(const char *names, const char *name)
{
    for (const char *at = name ? names : NULL; at; at = strchr(at, ','), at += at != NULL)
        if (strcspn(at, ",") == strlen(name) && text_starts_with(at, name))
            return true;
    return false;
}

bool config_default_covers(const config_t *config, const char *partition, const char *account)
{
    if (!config->default_partitions && !config->default_accounts)
        return true;
    return is_listed(config->default_partitions, partition) || is_listed(config->default_accounts, account);
}
