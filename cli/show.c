#include "cli.h"
#include "store/mark_file.h"

static json_t *describe_rank(uint32_t rank, const entry_t *entry)
{
    json_t *states = json_object();
    for (size_t i = 0; i < entry->states.count; i++) {
        const rngckpt_state_t *state = &entry->states.items[i];
        json_object_set_new(states, state->name,
                            json_pack("{ss sI ss}", "kind", state->kind, "bytes", (json_int_t)state->size, "sha256",
                                      digest_hex(digest_of(state->data, state->size)).text));
    }
    return json_pack("{sI so so}", "rank", (json_int_t)rank, "host", jsonx_lossy(entry->host), "states", states);
}

static void print_rank(uint32_t rank, const entry_t *entry)
{
    for (size_t i = 0; i < entry->states.count; i++) {
        const rngckpt_state_t *state = &entry->states.items[i];
        print_line("%5u  %-12s %-28s %-22s %8zu  %.12s", rank, entry->host, state->name, state->kind, state->size,
                   digest_hex(digest_of(state->data, state->size)).text);
    }
}

static void print_columns(void)
{
    print_line("%5s  %-12s %-28s %-22s %8s  %s", "RANK", "HOST", "STATE", "KIND", "BYTES", "SHA-256");
}

static void print_head(const manifest_t *manifest)
{
    const head_t *head = &manifest->head;
    print_line("manifest  %s", manifest->source.text);
    print_line("step      %lld", (long long)head->save.step);
    print_line("ranks     %u", head->save.world_size);
    print_line("exchange  %s", head->exchange);
    if (head->job.id[0])
        print_line("job       %s, restart %u", head->job.id, head->job.restart);
    if (head->time[0])
        print_line("saved     %s", head->time);
    print_line("%s", "");
    print_columns();
}

static json_t *describe(const manifest_t *manifest, json_t *ranks)
{
    const head_t *head = &manifest->head;
    return json_pack("{so ss so sI sI s{so sI} so so}", "manifest", jsonx_lossy(manifest->source.text), "save_id",
                     head->save.id, "exchange", jsonx_lossy(head->exchange), "step", (json_int_t)head->save.step,
                     "world_size", (json_int_t)head->save.world_size, "job", "id", jsonx_lossy(head->job.id), "restart",
                     (json_int_t)head->job.restart, "time", jsonx_lossy(head->time), "ranks", ranks);
}

/* Prints a table, or with `json` adds to that object. */
static int show_manifest(const manifest_t *manifest, json_t *json)
{
    rngckpt_error_t err;
    int status = EXIT_FINE;
    json_t *ranks = json ? json_array() : NULL;
    if (!json)
        print_head(manifest);
    for (uint32_t rank = 0; rank < manifest->head.save.world_size; rank++) {
        entry_t entry;
        if (manifest_entry(manifest, rank, &entry, &err)) {
            status = print_error(&err);
            json_array_append_new(ranks,
                                  json_pack("{sI so}", "rank", (json_int_t)rank, "error", jsonx_lossy(err.text)));
        } else if (json) {
            json_array_append_new(ranks, describe_rank(rank, &entry));
        } else {
            print_rank(rank, &entry);
        }
        states_free(&entry.states);
    }
    if (json) {
        json_t *description = describe(manifest, ranks);
        json_object_update(json, description);
        json_decref(description);
    }
    return status;
}

static int show_mark(const char *path, bool parted, json_t *rows)
{
    rngckpt_error_t err;
    uint32_t rank = 0;
    head_t head;
    entry_t entry;
    if (mark_file_inspect(path, &rank, &head, &entry, &err)) {
        json_array_append_new(rows, json_pack("{so so}", "mark", jsonx_lossy(path), "error", jsonx_lossy(err.text)));
        return print_error(&err);
    }
    if (rows) {
        json_t *row = describe_rank(rank, &entry);
        json_object_set_new(row, "mark", jsonx_lossy(path));
        json_object_set_new(row, "step", json_integer(head.save.step));
        json_array_append_new(rows, row);
    } else {
        if (parted)
            print_line("%s", "");
        print_line("mark      %s", path);
        print_line("step      %lld", (long long)head.save.step);
        print_columns();
        print_rank(rank, &entry);
    }
    states_free(&entry.states);
    return EXIT_FINE;
}

int command_show(const request_t *request)
{
    const char *path = request->paths[0];
    rngckpt_error_t err;
    manifest_t manifest = {0};
    glob_t marks;
    int status = EXIT_FINE;
    json_t *json = request->json ? json_object() : NULL;
    find_marks(path, &marks);
    int code = marks.gl_pathc && !path_is_dir(path) ? RNGCKPT_NONE : load_manifest(path, &manifest, &err);
    if (!code)
        status = show_manifest(&manifest, json);
    else if (code != RNGCKPT_NONE || !marks.gl_pathc)
        status = print_error(&err);
    if (json && marks.gl_pathc)
        json_object_set_new(json, "marks", json_array());
    for (size_t i = 0; i < marks.gl_pathc; i++)
        status |= show_mark(marks.gl_pathv[i], i || !code, json_object_get(json, "marks"));
    if (request->json && (!code || marks.gl_pathc))
        print_json(json_incref(json));
    json_decref(json);
    globfree(&marks);
    manifest_free(&manifest);
    return status;
}
