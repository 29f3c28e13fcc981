#include "config.h"

#include "base/text.h"
#include "pattern.h"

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
    if ((value = value_of(argument, "python")))
        return read_switch(value, &config->python, err);
    if ((value = value_of(argument, "helper_timeout")))
        return read_seconds(value, &config->helper_timeout, err);
    if ((value = value_of(argument, "helper")))
        return read_path(value, &config->helper, err);
    if ((value = value_of(argument, "shim")))
        return read_path(value, &config->shim, err);
    return error_set(err, RNGCKPT_ERR_USAGE,
                     "the arguments are dir=, default=, python=, timeout=, helper_timeout=, helper= and shim=");
}

config_t config_parse(int argc, char *const *argv, const warner_t *complain)
{
    config_t config = {
        .dir = "rng-ckpt-%j", .python = true, .helper_timeout = 30, .helper = HELPER_PATH, .shim = SHIM_DIR};
    for (int i = 0; i < argc; i++) {
        rngckpt_error_t err;
        error_clear(&err);
        if (read_argument(&config, argv[i], &err) && complain)
            warner_say(complain, "ignoring \"%s\" in plugstack.conf: %s", argv[i], err.text);
    }
    return config;
}
