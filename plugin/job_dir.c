#include "job_dir.h"

#include "base/text.h"
#include "variables.h"

#include <dirent.h>
#include <string.h>
#include <sys/stat.h>

const char *const job_dir_variables[] = {
    VARIABLE_PATTERN,
    VARIABLE_IN_BATCH,
    VARIABLE_UNASKED,
    VARIABLE_TOKEN,
    (VARIABLE_GIVEN "RNGCKPT_DIR"),
    "RNGCKPT_DIR",
    "SLURM_JOB_ID",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_USER",
    NULL,
};

static bool is_absolute(const char *path)
{
    return path && path[0] == '/';
}

typedef struct {
    path_t dir;
    path_t shared; /* the directory of the whole array, if `dir` was made from it; else "" */
    path_t spare;  /* the one to use if `dir` is another job's; "" if the user may have meant that */
} choice_t;

static int choose(choice_t *choice, lookup_f *lookup, void *arg, rngckpt_error_t *err)
{
    path_t pattern;
    uint32_t number = 0;
    const char *text = lookup(arg, VARIABLE_PATTERN);
    choice->shared.text[0] = choice->spare.text[0] = '\0';
    if (!is_absolute(text))
        return error_set(err, RNGCKPT_ERR_USAGE, VARIABLE_PATTERN " is not an absolute path");
    if (path_format(&pattern, err, "%s", text) || pattern_expand(&choice->dir, pattern.text, lookup, arg, err))
        return err->code;
    if (!pattern_has(pattern.text, "ja") && text_to_u32(lookup(arg, "SLURM_ARRAY_TASK_ID"), &number)) {
        choice->shared = choice->dir;
        if (path_format(&choice->dir, err, "%s/task-%u", choice->shared.text, number))
            return err->code;
    }
    if (pattern_has(pattern.text, "jA") && text_to_u32(lookup(arg, VARIABLE_TOKEN), &number))
        return path_format(&choice->spare, err, "%s-%08x", choice->dir.text, number);
    return 0;
}

int job_dir_given(path_t *dir, lookup_f *lookup, void *arg, rngckpt_error_t *err)
{
    choice_t choice;
    const char *script = lookup(arg, VARIABLE_IN_BATCH);
    if (is_absolute(script))
        return path_format(dir, err, "%s", script);
    if (choose(&choice, lookup, arg, err))
        return err->code;
    *dir = choice.spare.text[0] && path_is_dir(choice.spare.text) ? choice.spare : choice.dir;
    return 0;
}

const char *job_dir_own(lookup_f *lookup, void *arg)
{
    if (!lookup(arg, VARIABLE_IN_BATCH) && !lookup(arg, VARIABLE_UNASKED))
        return NULL;
    const char *given = lookup(arg, VARIABLE_GIVEN "RNGCKPT_DIR");
    const char *dir = lookup(arg, "RNGCKPT_DIR");
    return dir && given && strcmp(dir, given) == 0 ? NULL : dir;
}

int job_dir_used(path_t *dir, lookup_f *lookup, void *arg, rngckpt_error_t *err)
{
    const char *own = job_dir_own(lookup, arg);
    return is_absolute(own) ? path_format(dir, err, "%s", own) : job_dir_given(dir, lookup, arg, err);
}

static bool has_saves(const path_t *dir)
{
    bool found = false;
    DIR *listing = dir->text[0] ? opendir(dir->text) : NULL;
    if (!listing)
        return false;
    for (const struct dirent *file; !found && (file = readdir(listing));)
        found = text_ends_with(file->d_name, ".saves") || text_ends_with(file->d_name, ".marks") ||
                strcmp(file->d_name, ".notes") == 0;
    closedir(listing);
    return found;
}

void job_dir_claim(lookup_f *lookup, void *arg, const warner_t *warner)
{
    rngckpt_error_t ignored;
    choice_t choice;
    if (job_dir_own(lookup, arg) || choose(&choice, lookup, arg, &ignored))
        return;
    if (has_saves(&choice.shared) && !path_exists(choice.dir.text))
        warner_say(warner,
                   "this array task has the directory %s, and does not resume from the saves in %s; to use those, "
                   "export RNGCKPT_DIR in the script",
                   choice.dir.text, choice.shared.text);
    if (!choice.spare.text[0] || !has_saves(&choice.dir))
        return;
    if (mkdir(choice.spare.text, 0777) == 0 || path_is_dir(choice.spare.text))
        warner_say(warner, "%s is from another job with the same id, so this job uses %s", choice.dir.text,
                   choice.spare.text);
    else
        warner_say(warner,
                   "warning: %s is from another job with the same id, and %s cannot be made; this job may resume "
                   "the other's work",
                   choice.dir.text, choice.spare.text);
}
