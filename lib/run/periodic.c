#include "run/periodic.h"

#include "base/text.h"
#include "run/run.h"
#include "store/search.h"

#include <string.h>

#define SUFFIX ".ckpt"
#define OUTER ".0" /* in place of an inner run's number */

int periodic_start(path_t *path, const char *dir, const char *group, rngckpt_error_t *err)
{
    if (path_format(path, err, "%s/" PERIODIC_FOLDER "/%s.", dir, group + sizeof RUNS_FOLDER))
        return err->code;
    for (char *at = path->text + strlen(dir) + sizeof "/" PERIODIC_FOLDER; (at = strchr(at, '/'));)
        *at = '.';
    return 0;
}

bool periodic_ends(const char *rest, int numbers)
{
    for (; numbers > 0 && *rest == '.'; numbers--)
        rest += 1 + strspn(rest + 1, "0123456789");
    return strcmp(rest, SUFFIX) == 0;
}

int periodic_path(path_t *path, const char *dir, const char *run, rngckpt_error_t *err)
{
    path_t start;
    if (periodic_start(&start, dir, run, err))
        return err->code;
    bool inner = strchr(run + sizeof RUNS_FOLDER, '/') != strrchr(run, '/');
    return path_format(path, err, "%.*s%s" SUFFIX, (int)strlen(start.text) - 1, start.text, inner ? "" : OUTER);
}

bool periodic_belongs(const char *dir, const char *name, const char *job)
{
    rngckpt_error_t ignored;
    path_t run;
    path_t path;
    run_file_t file = {0};
    if (!text_ends_with(name, SUFFIX) ||
        path_format(&run, &ignored, "%.*s", (int)(strlen(name) - strlen(SUFFIX)), name))
        return false;
    bool outer = text_ends_with(run.text, OUTER);
    if (outer)
        run.text[strlen(run.text) - strlen(OUTER)] = '\0';
    for (int level = outer; level < 2; level++) {
        char *dot = strrchr(run.text, '.');
        if (dot)
            *dot = '/';
    }
    bool belongs = !path_format(&path, &ignored, "%s/" RUNS_FOLDER "/%s" RUN_SUFFIX, dir, run.text) &&
                   !run_file_read(path.text, &file, &ignored) && (!job || strcmp(file.job, job) == 0);
    json_decref(file.root);
    return belongs;
}

bool periodic_is_temporary(const char *name)
{
    return text_starts_with(name, ".rng-ckpt-") && text_ends_with(name, ".tmp");
}
