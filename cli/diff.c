#include "base/text.h"
#include "check/digests.h"
#include "cli.h"

#include <string.h>

typedef struct {
    manifest_t sides[2];
    json_t *rows; /* NULL unless the output is JSON */
    size_t count;
    uint32_t rank;
    parting_t parting;
} diff_t;

static void report(diff_t *diff, uint32_t rank, const char *name, const char *difference)
{
    if (diff->rows) {
        json_array_append_new(
            diff->rows, json_pack("{sI ss ss}", "rank", (json_int_t)rank, "state", name, "difference", difference));
    } else {
        if (!diff->count)
            print_line("%5s  %-28s %s", "RANK", "STATE", "DIFFERENCE");
        print_line("%5u  %-28s %s", rank, name, difference);
    }
    diff->count++;
}

static void report_digest(void *arg, uint32_t subject, const char *name)
{
    diff_t *diff = arg;
    char full[400];
    text_format(full, sizeof full, *name ? "%s: %s" : "%s%s", subject_word(subject), name);
    json_t *whole = jsonx_lossy(full); /* it may have been cut inside a character */
    report(diff, diff->rank, whole ? json_string_value(whole) : "", "digest differs");
    json_decref(whole);
}

/* False if they cannot be told apart by name. */
static bool compare_digests(diff_t *diff, uint32_t rank, const states_t *first, const states_t *second)
{
    json_t *one = digests_read(first);
    json_t *other = digests_read(second);
    size_t before = diff->count;
    diff->rank = rank;
    digests_subtract(one, other);
    digests_each(one, report_digest, diff);
    json_decref(one);
    json_decref(other);
    return diff->count > before;
}

/* These say where and how a run was started, and nothing of what it computes. */
static bool is_circumstance(const char *name)
{
    return strcmp(name, "rngckpt.lightning.folders") == 0 || strcmp(name, "rngckpt.place") == 0 ||
           strcmp(name, "rngckpt.logs") == 0 || strcmp(name, "rngckpt.trainer.folder") == 0;
}

static void compare_states(diff_t *diff, uint32_t rank, const states_t *first, const states_t *second)
{
    for (size_t i = 0; i < first->count; i++) {
        const rngckpt_state_t *one = &first->items[i];
        const rngckpt_state_t *other = states_find(second, one->name);
        if (is_circumstance(one->name))
            continue;
        if (!other)
            report(diff, rank, one->name, "only in the first");
        else if (strcmp(one->kind, other->kind) != 0)
            report(diff, rank, one->name, "kind differs");
        else if ((one->size != other->size || memcmp(one->data, other->data, one->size) != 0) &&
                 !(strcmp(one->name, DIGESTS_NAME) == 0 && compare_digests(diff, rank, first, second)))
            report(diff, rank, one->name, "state differs");
    }
    for (size_t i = 0; i < second->count; i++)
        if (!states_find(first, second->items[i].name) && !is_circumstance(second->items[i].name))
            report(diff, rank, second->items[i].name, "only in the second");
}

static int compare_ranks(diff_t *diff, rngckpt_error_t *err)
{
    const uint32_t sizes[] = {diff->sides[0].head.save.world_size, diff->sides[1].head.save.world_size};
    int code = 0;
    for (uint32_t rank = 0; !code && (rank < sizes[0] || rank < sizes[1]); rank++) {
        entry_t entries[2] = {0};
        for (int side = 0; side < 2 && !code; side++)
            code = rank < sizes[side] ? manifest_entry(&diff->sides[side], rank, &entries[side], err) : 0;
        if (!code)
            compare_states(diff, rank, &entries[0].states, &entries[1].states);
        states_free(&entries[0].states);
        states_free(&entries[1].states);
    }
    return code;
}

static json_t *parting_json(const parting_t *parting)
{
    json_t *parted = parting->difference.found ? difference_json(&parting->difference) : NULL;
    if (parting->agreed >= 0)
        json_object_set_new(parted, "last_equal_step", json_integer(parting->agreed));
    return parted;
}

static void print_parting(const parting_t *parting)
{
    const difference_t *difference = &parting->difference;
    if (difference->found && parting->agreed == difference->step - 1)
        print_line("the runs parted at %s", difference_phrase(difference).text);
    else if (difference->found && parting->agreed >= 0)
        print_line("the runs parted after step %lld, and no later than %s", (long long)parting->agreed,
                   difference_phrase(difference).text);
    else if (difference->found)
        print_line("the runs parted no later than %s", difference_phrase(difference).text);
    else if (parting->agreed >= 0)
        print_line("the runs agree in every step that both have fingerprints of, up to step %lld",
                   (long long)parting->agreed);
}

static int conclude(const diff_t *diff)
{
    const save_t *first = &diff->sides[0].head.save;
    const save_t *second = &diff->sides[1].head.save;
    bool equal = !diff->count && !diff->parting.difference.found && first->step == second->step &&
                 first->world_size == second->world_size;
    if (diff->rows) {
        print_json(json_pack("{sb s[II] s[II] sO so*}", "equal", equal, "step", (json_int_t)first->step,
                             (json_int_t)second->step, "world_size", (json_int_t)first->world_size,
                             (json_int_t)second->world_size, "differences", diff->rows, "parted",
                             parting_json(&diff->parting)));
        return equal ? EXIT_FINE : EXIT_FAULT;
    }
    if (first->step != second->step)
        print_line("the steps differ: %lld and %lld", (long long)first->step, (long long)second->step);
    if (first->world_size != second->world_size)
        print_line("the numbers of ranks differ: %u and %u", first->world_size, second->world_size);
    if (equal)
        print_line("equal");
    else
        print_parting(&diff->parting);
    return equal ? EXIT_FINE : EXIT_FAULT;
}

int command_diff(const request_t *request)
{
    rngckpt_error_t err;
    diff_t diff = {.rows = request->json ? json_array() : NULL,
                   .parting = parting_find(request->paths[0], request->paths[1])};
    bool failed = load_manifest(request->paths[0], &diff.sides[0], &err) ||
                  load_manifest(request->paths[1], &diff.sides[1], &err) || compare_ranks(&diff, &err);
    int status = failed ? print_error(&err) : conclude(&diff);
    json_decref(diff.rows);
    manifest_free(&diff.sides[0]);
    manifest_free(&diff.sides[1]);
    return status;
}
