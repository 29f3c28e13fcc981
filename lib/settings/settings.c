#include "settings/settings.h"

#include "base/plugin_variables.h"
#include "base/stop_signals.h"
#include "base/text.h"
#include "settings/schedule.h"

#include <string.h>
#include <unistd.h>

/* Members that a later header has added must be zero, which asks for their default. */
static int copy_options(rngckpt_options_t *options, const rngckpt_options_t *given, rngckpt_error_t *err)
{
    if (!given)
        return 0;
    if (given->size < sizeof given->size || given->size > 4096)
        return error_set(err, RNGCKPT_ERR_USAGE, "set the options' size to sizeof(rngckpt_options_t)");
    for (size_t i = sizeof *options; i < given->size; i++)
        if (((const char *)given)[i])
            return error_set(err, RNGCKPT_ERR_VERSION,
                             "an option is newer than this library, release " PACKAGE_VERSION);
    memcpy(options, given, given->size < sizeof *options ? given->size : sizeof *options);
    if (!(options->timeout >= 0))
        return error_set(err, RNGCKPT_ERR_USAGE, "the options' timeout must be a positive number of seconds, or 0");
    return 0;
}

int settings_check_name(const char *name, rngckpt_error_t *err)
{
    if (strlen(name) > 100 || strchr(name, '/') || name[0] == '.')
        return error_set(err, RNGCKPT_ERR_USAGE,
                         "the name \"%s\" must have at most 100 bytes, no slash, and no dot at its start", name);
    return 0;
}

static int read_switch(const char *variable, const char *off, const char *on, bool *value, rngckpt_error_t *err)
{
    const char *text = env_text(variable);
    *value = text && strcmp(text, on) == 0;
    if (text && !*value && strcmp(text, off) != 0)
        return error_set(err, RNGCKPT_ERR_USAGE, "%s is \"%s\"; use %s or %s", variable, text, off, on);
    return 0;
}

static int read_seconds(const char *variable, const char *fallback, double *seconds, rngckpt_error_t *err)
{
    const char *text = env_text(variable);
    if (!text_to_seconds(text ? text : fallback, seconds))
        return error_set(err, RNGCKPT_ERR_USAGE, "%s is \"%s\"; give a positive number of seconds", variable, text);
    return 0;
}

static int read_resuming(settings_t *settings, rngckpt_error_t *err)
{
    static const char *const choices[] = {"auto", "never", "always"};
    const char *choice = env_text("RNGCKPT_RESUME");
    while (choice && strcmp(choice, choices[settings->resume]) != 0)
        if (++settings->resume > RNGCKPT_RESUME_ALWAYS)
            return error_set(err, RNGCKPT_ERR_USAGE, "RNGCKPT_RESUME is \"%s\"; use auto, never or always", choice);
    if (schedule_parse(env_text("RNGCKPT_EVERY"), &settings->every, err))
        return err->code;
    double seconds = settings->every.seconds;
    if (seconds > 0 && seconds < settings->stop_interval) /* the ranks agree on both in the same rounds */
        settings->stop_interval = seconds;
    return 0;
}

int rngckpt_policy(rngckpt_policy_t *policy, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    settings_t settings = {0};
    error_clear(&err);
    if (!settings_read(&settings, NULL, &err) && policy)
        *policy = (rngckpt_policy_t){.site_default = settings.site_default,
                                     .asked = settings.dir.text[0] && !settings.site_default,
                                     .resume = settings.resume,
                                     .every = settings.every,
                                     .rehearsal = settings.rehearsal,
                                     .strict = settings.strict};
    return error_deliver(&err, out);
}

int rngckpt_stop_signals(uint64_t *signals, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    uint64_t found = 0;
    error_clear(&err);
    if (!stop_signals_parse(env_text("RNGCKPT_SIGNAL"), &found, &err) && signals)
        *signals = found;
    return error_deliver(&err, out);
}

static void read_host(settings_t *settings)
{
    const char *node = env_text("SLURMD_NODENAME");
    if (node)
        text_format(settings->host, sizeof settings->host, "%s", node);
    else
        gethostname(settings->host, sizeof settings->host - 1);
}

static bool is_from_plugin(const char *value, const char *given)
{
    return value && given && strcmp(value, given) == 0;
}

/* A batch script can set its own RNGCKPT_DIR after the plugin has applied the site's default. */
static void read_site_default(settings_t *settings)
{
    if (!env_text(VARIABLE_SITE_DEFAULT))
        return;
    const char *dir = env_text("RNGCKPT_DIR");
    const char *given = env_text(VARIABLE_GIVEN "RNGCKPT_DIR");
    settings->site_default = !dir || !given || is_from_plugin(dir, given);
    if (!settings->site_default &&
        is_from_plugin(env_text("RNGCKPT_ON_MISMATCH"), env_text(VARIABLE_GIVEN "RNGCKPT_ON_MISMATCH")))
        settings->lenient = false;
}

int settings_read(settings_t *settings, const rngckpt_options_t *opts, rngckpt_error_t *err)
{
    rngckpt_options_t *options = &settings->options;
    bool resize = false;
    if (copy_options(options, opts, err) || stop_signals_parse(env_text("RNGCKPT_SIGNAL"), &settings->signals, err) ||
        read_switch("RNGCKPT_ON_MISMATCH", "error", "warn", &settings->lenient, err) ||
        read_switch("RNGCKPT_STRICT", "0", "1", &settings->strict, err) ||
        read_switch("RNGCKPT_RESIZE", "0", "1", &resize, err) ||
        read_seconds("RNGCKPT_STOP_INTERVAL", "0.5", &settings->stop_interval, err) || read_resuming(settings, err) ||
        (options->timeout == 0 && read_seconds("RNGCKPT_TIMEOUT", "600", &options->timeout, err)))
        return err->code;
    options->flags |= resize ? RNGCKPT_RESIZE : 0;
    settings->warner = (warner_t){options->warn, options->warn_arg};
    settings->job = job_read();
    if (!text_to_u32(env_text(VARIABLE_REHEARSAL), &settings->rehearsal) || settings->rehearsal > REHEARSAL_STEPS_MAX)
        settings->rehearsal = 0;
    read_host(settings);
    read_site_default(settings);

    const char *job_dir = env_text("RNGCKPT_DIR");
    const char *dir = options->dir && *options->dir ? options->dir : job_dir;
    const char *name = options->name && *options->name ? options->name : env_text("RNGCKPT_NAME");
    if ((dir && path_absolute(&settings->dir, dir, err)) ||
        (job_dir && path_absolute(&settings->job_dir, job_dir, err)) || (name && settings_check_name(name, err)))
        return err->code;
    text_format(settings->name, sizeof settings->name, "%s", name ? name : "");
    return 0;
}
