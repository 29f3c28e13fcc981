#include "check/windows.h"

#include "base/text.h"
#include "check/step_file.h"

#include <string.h>

window_t window_make(int64_t base, uint32_t length)
{
    return (window_t){.base = base, .left = length};
}

void window_add(window_t *window, int64_t step, uint32_t subject, const char *name, print_t print)
{
    bool folded = subject_is_state(subject) && subject != RNGCKPT_ATTRIBUTE;
    if (folded && subject != RNGCKPT_RATES && window->index)
        return;
    if (!window->now.size)
        window->now.step = step == RNGCKPT_ANY_STEP ? window->base + 1 + window->index : step;
    step_add(&window->now, subject, folded ? "" : name, print);
}

/* A program may fingerprint the saved step itself after the save. A resume does not repeat that, so it is extra. */
void window_next(window_t *window)
{
    if (!window->now.size)
        return;
    window->left -= window->left && (window->index || window->now.step != window->base);
    window->index++;
    window->now = (prints_t){0};
}

static void close_window(windows_t *windows, uint32_t at)
{
    memmove(windows->open + at, windows->open + at + 1, (--windows->count - at) * sizeof *windows->open);
}

void windows_open(windows_t *windows, const char *name, int64_t base)
{
    if (!windows->folder.text[0])
        return;
    if (windows->count == WINDOWS_MAX)
        close_window(windows, 0);
    window_t *window = &windows->open[windows->count++];
    *window = window_make(base, windows->length);
    text_format(window->name, sizeof window->name, "%s", name);
}

void windows_close(windows_t *windows, const char *name)
{
    for (uint32_t at = windows->count; at-- > 0;)
        if (strcmp(windows->open[at].name, name) == 0)
            close_window(windows, at);
}

static bool store(windows_t *windows, window_t *window)
{
    rngckpt_error_t ignored;
    path_t path;
    if (windows->rank == 0 && !window->index && !window->now.world_size)
        step_files_thin(windows->folder.text, windows->world_size, windows->files++);
    window->now.world_size = windows->world_size;
    return !path_format(&path, &ignored, "%s/%s" STEPS_SUFFIX, windows->folder.text, window->name) &&
           !step_file_write(path.text, windows->rank, window->index, windows->length + 1, &window->now, &ignored);
}

void windows_open_late(windows_t *windows, const char *name, int64_t base, uint32_t missed, uint32_t collectives)
{
    if (!windows->folder.text[0] || missed >= windows->length)
        return;
    windows_open(windows, name, base);
    for (window_t *window = &windows->open[windows->count - 1]; window->index < missed; window->index++) {
        window->now = (prints_t){.step = base + 1 + window->index, .collectives = collectives, .ended = true};
        store(windows, window);
        window->now = (prints_t){0};
        window->left--;
    }
}

void windows_store(windows_t *windows, uint32_t collectives, bool ended)
{
    for (uint32_t at = 0; at < windows->count;) {
        window_t *window = &windows->open[at];
        window->now.collectives = collectives;
        window->now.ended = ended;
        bool stored = !window->now.size || store(windows, window);
        if (ended)
            window_next(window);
        if (stored && window->left)
            at++;
        else
            close_window(windows, at);
    }
}
