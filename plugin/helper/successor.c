/* A job whose script submits itself again must not be requeued as well, or the jobs would double each time. */
#include "base/text.h"
#include "helper/helper.h"
#include "store/file.h"
#include "store/flag_files.h"
#include "variables.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static bool has_text(const char *path, const bytes_t *text)
{
    struct stat status;
    bytes_t found = {0};
    bool same = stat(path, &status) == 0 && S_ISREG(status.st_mode) && (size_t)status.st_size == text->size &&
                !file_read(path, &found, &(rngckpt_error_t){0}) && found.size == text->size &&
                memcmp(found.data, text->data, text->size) == 0;
    bytes_free(&found);
    return same;
}

void successor_note(const helper_t *helper, uint32_t pid)
{
    rngckpt_error_t ignored;
    char path[64];
    bytes_t script = {0};
    char *word = NULL;
    size_t room = 0;
    const char *own = env_text(VARIABLE_SCRIPT);
    text_format(path, sizeof path, "/proc/%u/cmdline", pid);
    FILE *words = own && !file_read(own, &script, &ignored) && script.size ? fopen(path, "re") : NULL;
    while (words && getdelim(&word, &room, '\0', words) > 0)
        if (has_text(word, &script))
            flag_create(helper->handover.dir, &helper->handover.job, FLAG_SUCCESSOR, &ignored);
    if (words)
        (void)fclose(words);
    free(word);
    bytes_free(&script);
}
