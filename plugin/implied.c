/* The options of sbatch that the flag implies. SPANK has no call for them, and SBATCH_ variables are read too early and
 * would override the script's own #SBATCH lines. So this uses sbatch's own functions, which are the same from Slurm
 * 22.05 to 26.05. */
#include "base/text.h"
#include "plugin.h"
#include "variables.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static bool find(const char *name, void *function)
{
    void *symbol = dlsym(RTLD_DEFAULT, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

bool implied_is_sbatch(void)
{
    return spank_context() == S_CTX_ALLOCATOR && dlsym(RTLD_DEFAULT, "sbopt");
}

/* `signal` is as in "B:USR1@120". Slurm leaves out its default of 60 seconds. */
static void note_warning(const char *signal)
{
    const char *at = signal ? strchr(signal, '@') : NULL;
    setenv(VARIABLE_WARNING, at ? at + 1 : "60", 1);
}

void implied_set(void)
{
    bool (*is_set)(void *, const char *) = NULL;
    int (*set)(void *, const char *, const char *, bool) = NULL;
    char *(*get)(void *, const char *) = NULL;
    void *options = dlsym(RTLD_DEFAULT, "opt");
    if (!options || !find("slurm_option_isset", &is_set) || !find("slurm_option_set", &set) ||
        !find("slurm_option_get", &get)) {
        warner_say(&user_warner, "warning: with this sbatch the flag implies no other option; give --requeue, "
                                 "--open-mode=append and --signal=USR1@120");
        return;
    }
    if (!is_set(options, "requeue") && !is_set(options, "no-requeue"))
        set(options, "requeue", NULL, false);
    if (!is_set(options, "open-mode")) {
        set(options, "open-mode", "append", false);
        setenv("SLURM_OPEN_MODE", "a", 0); /* for the files of `srun --output` */
    }
    if (is_set(options, "signal"))
        note_warning(get(options, "signal"));
    else
        setenv(VARIABLE_WARNING, NO_WARNING, 0);
}
