/* libFuzzer: any text as the DIR of --rng-ckpt, as the job's name, and as an argument in plugstack.conf. */
#include "config.h"
#include "job_dir.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const char *look_up(void *value, const char *name)
{
    return strstr(name, "ARRAY") ? NULL : value;
}

static void ignore(void *arg, const char *text)
{
    (void)arg, (void)text;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    rngckpt_error_t err;
    path_t pattern;
    path_t dir;
    char *text = strndup((const char *)data, size);
    if (pattern_make(&pattern, text, &err) == 0) {
        /* What was accepted is absolute, and fails later only by its length. */
        int code = pattern_expand(&dir, pattern.text, look_up, text, &err);
        if (code ? code != RNGCKPT_ERR_LIMIT : dir.text[0] != '/')
            abort();
    }
    pattern_expand(&dir, text, look_up, text, &err);
    job_dir_used(&dir, look_up, text, &err);
    config_parse(1, &text, &(warner_t){ignore, NULL});
    free(text);
    return 0;
}
