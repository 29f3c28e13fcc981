#include "base/text.h"
#include "cli.h"
#include "settings/settings.h"
#include "store/search.h"

#include <stdio.h>

int command_latest(const request_t *request)
{
    rngckpt_error_t err;
    path_t dir;
    found_t found = {0};
    const char *given = request->path_count ? request->paths[0] : env_text("RNGCKPT_DIR");
    const char *name = request->name ? request->name : env_text("RNGCKPT_NAME");
    if (!given || !*given)
        error_format(&err, RNGCKPT_ERR_USAGE, "latest needs the job's directory: name it, or set RNGCKPT_DIR");
    if (!given || !*given || (name && settings_check_name(name, &err))) {
        print_error(&err);
        return EXIT_MISUSE;
    }
    if (path_absolute(&dir, given, &err) || (name ? search_name(dir.text, name, &print_warning, &found, &err)
                                                  : search_dir(dir.text, &print_warning, &found, &err))) {
        print_error(&err);
        return err.code == RNGCKPT_NONE && !found.loss ? EXIT_FAULT : EXIT_LOST;
    }
    const char *checkpoint = found_path(&found);
    if (request->json)
        print_json(json_pack("{so so sI sI}", "checkpoint", jsonx_lossy(checkpoint), "manifest",
                             jsonx_lossy(found.manifest.text), "step", (json_int_t)found.head.save.step, "world_size",
                             (json_int_t)found.head.save.world_size));
    else
        (void)puts(checkpoint); /* byte for byte, for a script */
    return EXIT_FINE;
}
