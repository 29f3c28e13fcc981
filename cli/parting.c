/* Where two jobs' runs parted, by the fingerprints that both have kept. */
#include "base/text.h"
#include "check/journal.h"
#include "check/step_file.h"
#include "cli.h"

#include <stdlib.h>

/* For each step, the name of the newest file that has it. */
static json_t *index_steps(const char *folder, steps_t *scratch)
{
    bytes_t listed = {0};
    json_t *index = json_object();
    size_t count = step_files_list(folder, &listed);
    for (size_t i = 0; i < count; i++) {
        rngckpt_error_t ignored;
        path_t path;
        char key[24];
        const char *name = ((const step_file_t *)listed.data)[i].name;
        if (path_format(&path, &ignored, "%s/%s", folder, name) || step_file_read(path.text, 0, 0, scratch, &ignored))
            continue;
        for (uint32_t j = 0; j < scratch->count; j++)
            if (text_format(key, sizeof key, "%lld", (long long)scratch->steps[j].step))
                json_object_set_new(index, key, json_string(name));
    }
    bytes_free(&listed);
    return index;
}

static void compare_folders(const char *one, const char *other, steps_t *scratch, parting_t *parting, bytes_t *agreed)
{
    json_t *first = index_steps(one, scratch);
    json_t *second = index_steps(other, scratch);
    for (void *at = json_object_iter(first); at; at = json_object_iter_next(first, at)) {
        rngckpt_error_t ignored;
        path_t paths[2];
        difference_t here = {0};
        const char *twin = jsonx_text(second, json_object_iter_key(at));
        int64_t step = strtoll(json_object_iter_key(at), NULL, 10);
        if (!twin || (parting->difference.found && step > parting->difference.step) ||
            path_format(&paths[0], &ignored, "%s/%s", one, json_string_value(json_object_iter_value(at))) ||
            path_format(&paths[1], &ignored, "%s/%s", other, twin))
            continue;
        if (step_files_compare(paths[0].text, paths[1].text, step, &here) && !here.found)
            bytes_add(agreed, &step, sizeof step);
        difference_keep_first(&parting->difference, &here);
    }
    json_decref(first);
    json_decref(second);
}

parting_t parting_find(const char *one, const char *other)
{
    parting_t parting = {.agreed = -1};
    steps_t *scratch = malloc(sizeof *scratch);
    bytes_t agreed = {0};
    glob_t folders;
    journal_folders(one, &folders);
    for (size_t i = 0; scratch && i < folders.gl_pathc; i++) {
        path_t twin;
        if (!path_format(&twin, &(rngckpt_error_t){0}, "%s/%s", other, path_name(folders.gl_pathv[i])))
            compare_folders(folders.gl_pathv[i], twin.text, scratch, &parting, &agreed);
    }
    for (size_t i = 0; !agreed.failed && i < agreed.size / sizeof(int64_t); i++) {
        int64_t step = ((const int64_t *)agreed.data)[i];
        if (step > parting.agreed && (!parting.difference.found || step < parting.difference.step))
            parting.agreed = step;
    }
    globfree(&folders);
    bytes_free(&agreed);
    free(scratch);
    return parting;
}
