#include "run/periodic.h"

#include "base/text.h"
#include "run/run.h"
#include "store/search.h"

#include <string.h>

#define SUFFIX ".ckpt"

int periodic_path(path_t *path, const char *dir, const char *run, rngckpt_error_t *err)
{
    if (path_format(path, err, "%s/" PERIODIC_FOLDER "/%s" SUFFIX, dir, run + sizeof RUNS_FOLDER))
        return err->code;
    for (char *at = path->text + strlen(dir) + sizeof "/" PERIODIC_FOLDER; (at = strchr(at, '/'));)
        *at = '.';
    return 0;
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
    for (int level = 0; level < 2; level++) {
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
