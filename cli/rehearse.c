/* rng-ckpt rehearse: run a command a few steps past a checkpoint, resume it twice, and compare.
 *
 * RNGCKPT_REHEARSAL has the library end the program at that point. A launcher or a script around it is ended here. */
#include "base/deadline.h"
#include "base/process.h"
#include "base/text.h"
#include "check/journal.h"
#include "check/step_file.h"
#include "check/verdict.h"
#include "cli.h"
#include "settings/settings.h"
#include "store/file.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SECONDS_TO_LEAVE 3.0
#define SECONDS_AFTER_SIGTERM 10.0
#define SECONDS_BETWEEN_LINES 20.0

enum {
    EXIT_UNKNOWN = 2,
    RUNS = 3,
    LINES_SHOWN = 15
};

typedef struct {
    const char *const *argv;
    path_t dir;
    path_t output;  /* of the last run */
    json_t *before; /* the starts of the earlier runs */
    json_t *starts; /* and of this one */
    int status;
} rehearsal_t;

static volatile sig_atomic_t interrupted;

static void interrupt(int number)
{
    interrupted = number;
}

static void tell(const char *text)
{
    print_line("%s", text);
    (void)fflush(stdout);
}

static void read_starts(rehearsal_t *rehearsal)
{
    json_t *all = status_read(rehearsal->dir.text);
    json_array_clear(rehearsal->starts);
    for (size_t i = 0; i < json_array_size(all); i++) {
        bool is_old = false;
        for (size_t j = 0; j < json_array_size(rehearsal->before); j++)
            is_old |= json_equal(json_object_get(json_array_get(all, i), "time"),
                                 json_object_get(json_array_get(rehearsal->before, j), "time"));
        if (!is_old)
            json_array_append(rehearsal->starts, json_array_get(all, i));
    }
    json_decref(all);
}

/* The first item of that list in any of this run's starts. */
static json_t *first_of(const rehearsal_t *rehearsal, const char *list)
{
    json_t *found = NULL;
    for (size_t i = 0; !found && i < json_array_size(rehearsal->starts); i++)
        found = json_array_get(json_object_get(json_array_get(rehearsal->starts, i), list), 0);
    return found;
}

static bool is_over(const rehearsal_t *rehearsal)
{
    bool any = false;
    for (size_t i = 0; i < json_array_size(rehearsal->starts); i++) {
        const char *end = jsonx_text(json_array_get(rehearsal->starts, i), "end");
        if (strcmp(end, "killed") == 0 || strcmp(end, "running") == 0)
            return false;
        any |= strcmp(end, "rehearsed") == 0;
    }
    return any;
}

static bool ends_within(pid_t child, double seconds, int *status)
{
    deadline_t deadline = deadline_in(seconds);
    while (waitpid(child, status, WNOHANG) == 0) {
        if (!deadline_slice(&deadline))
            return false;
        poll(NULL, 0, 20);
    }
    return true;
}

static void follow(rehearsal_t *rehearsal, pid_t child, bool first)
{
    const double begun = clock_seconds();
    double said = begun;
    bool ended = false;
    do {
        ended = ends_within(child, 0.1, &rehearsal->status);
        read_starts(rehearsal);
        if (clock_seconds() - said > SECONDS_BETWEEN_LINES) {
            said = clock_seconds();
            print_line("  %.0f s: %s", said - begun,
                       first_of(rehearsal, first ? "saves" : "resumes") ? "making the steps after the checkpoint"
                       : first                                          ? "waiting for the first checkpoint"
                                                                        : "waiting for the resume");
            (void)fflush(stdout);
        }
    } while (!ended && !interrupted && !is_over(rehearsal));
    if (!ended && (interrupted || !ends_within(child, SECONDS_TO_LEAVE, &rehearsal->status))) {
        kill(-child, SIGTERM);
        ended = ends_within(child, SECONDS_AFTER_SIGTERM, &rehearsal->status);
        kill(-child, SIGKILL);
        if (!ended)
            waitpid(child, &rehearsal->status, 0);
    }
}

static int run_once(rehearsal_t *rehearsal, int number, rngckpt_error_t *err)
{
    json_array_extend(rehearsal->before, rehearsal->starts);
    if (path_format(&rehearsal->output, err, "%s/output-%d", rehearsal->dir.text, number + 1))
        return err->code;
    int output = open(rehearsal->output.text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    pid_t child = output < 0 ? -1 : process_start(&(process_t){.argv = rehearsal->argv}, output);
    int code = child < 0 ? error_errno(err, "cannot start %s", rehearsal->argv[0]) : 0;
    if (output >= 0)
        close(output);
    if (code)
        return code;
    follow(rehearsal, child, number == 0);
    if (interrupted)
        return error_set(err, RNGCKPT_ERR_USAGE, "the rehearsal was interrupted");
    if (first_of(rehearsal, number ? "resumes" : "saves"))
        return 0;
    int status = WIFSIGNALED(rehearsal->status) ? 128 + WTERMSIG(rehearsal->status) : WEXITSTATUS(rehearsal->status);
    if (status == 127)
        return error_set(err, RNGCKPT_ERR_USAGE, "%s cannot be run, or ended with status 127", rehearsal->argv[0]);
    return error_set(err, RNGCKPT_NONE, "the command ended with status %d and %s", status,
                     number ? "did not resume; it has to load its newest checkpoint when it starts"
                            : "saved no checkpoint through rng-ckpt");
}

static void show_output(const char *path)
{
    bytes_t text = {0};
    size_t lines = 0;
    if (!file_read(path, &text, &(rngckpt_error_t){0}) && text.size) {
        char *at = text.data + text.size - 1;
        while (at > text.data && (at[-1] != '\n' || ++lines < LINES_SHOWN))
            at--;
        tell("The end of its output:");
        for (char *rest = NULL, *line = strtok_r(at, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
            print_line("  %s", line);
    }
    bytes_free(&text);
}

/* The files of resumes have a + in their names. */
static bool compare_resumes(const char *dir, difference_t *difference)
{
    glob_t files;
    bool compared = false;
    path_glob(dir, "/*" CHECKS_SUFFIX "/*+*" STEPS_SUFFIX, &files);
    for (size_t i = 1; i < files.gl_pathc; i++) {
        const char *one = files.gl_pathv[i - 1];
        if (strncmp(one, files.gl_pathv[i], (size_t)(strrchr(one, '+') - one) + 1) == 0)
            compared |= step_files_compare(one, files.gl_pathv[i], RNGCKPT_ANY_STEP, difference);
    }
    globfree(&files);
    return compared;
}

static int conclude(const rehearsal_t *rehearsal, unsigned verified, unsigned bad)
{
    difference_t difference = {0};
    if (!bad) {
        tell(verified == RUNS - 1
                 ? "exact: both resumes repeated the first run's steps, bit for bit"
                 : "could not tell: no step was compared; a C program has to call rngckpt_fingerprint");
        return verified == RUNS - 1 ? EXIT_FINE : EXIT_UNKNOWN;
    }
    bool compared = compare_resumes(rehearsal->dir.text, &difference);
    if (difference.found)
        print_line("not exact: the computation is not deterministic, since the two resumes differ from each other (%s)",
                   difference_phrase(&difference).text);
    else if (compared)
        tell("not exact: state is lost, since the two resumes agree with each other but not with the first run");
    else
        tell("not exact");
    return EXIT_FAULT;
}

static int rehearse(rehearsal_t *rehearsal)
{
    static const char *const titles[RUNS] = {"1/3 running past a checkpoint", "2/3 resuming", "3/3 resuming again"};
    unsigned verified = 0;
    unsigned bad = 0;
    for (int number = 0; number < RUNS; number++) {
        rngckpt_error_t err;
        tell(titles[number]);
        if (run_once(rehearsal, number, &err)) {
            show_output(rehearsal->output.text);
            print_line("could not tell: %s", err.text);
            return EXIT_UNKNOWN;
        }
        const json_t *resume = first_of(rehearsal, "resumes");
        if (number == 0) {
            print_line("  saved at step %lld", (long long)json_integer_value(first_of(rehearsal, "saves")));
            continue;
        }
        print_line("  %s", jsonx_text(resume, "text"));
        verified += strcmp(jsonx_text(resume, "verdict"), VERDICT_VERIFIED) == 0;
        bad += strcmp(jsonx_text(resume, "verdict"), VERDICT_NOT_EXACT) == 0;
    }
    return conclude(rehearsal, verified, bad);
}

/* The shim is looked for beside this program first, since an installation may have been moved. */
static void add_shim(void)
{
    path_t shim = {""};
    bytes_t paths = {0};
    ssize_t size = readlink("/proc/self/exe", shim.text, sizeof shim.text - 64);
    for (int level = 0; size > 0 && level < 2; level++)
        path_up(&shim);
    text_format(shim.text + strlen(shim.text), 64, "/share/rng-ckpt/shim");
    const char *found = path_is_dir(shim.text) ? shim.text : path_is_dir(SHIM_DIR) ? SHIM_DIR : NULL;
    bytes_add_text(&paths, env_text("PYTHONPATH") ? env_text("PYTHONPATH") : "");
    bytes_add_text(&paths, paths.size ? ":" : "");
    bytes_add_text(&paths, found ? found : "");
    if (found && !paths.failed)
        setenv("PYTHONPATH", paths.data, 1);
    bytes_free(&paths);
}

/* In the working directory, which the nodes are likelier to share than $TMPDIR. */
static int prepare(path_t *dir, const char *steps, rngckpt_error_t *err)
{
    static const char *const unset[] = {"RNGCKPT_RESUME", "RNGCKPT_STRICT", "RNGCKPT_DISABLE", "RNGCKPT_SITE_DEFAULT"};
    if (path_absolute(dir, "rng-ckpt-rehearsal.XXXXXX", err))
        return err->code;
    if (!mkdtemp(dir->text))
        return error_errno(err, "cannot make the directory %s", dir->text);
    for (size_t i = 0; i < sizeof unset / sizeof *unset; i++)
        unsetenv(unset[i]);
    setenv("RNGCKPT_DIR", dir->text, 1);
    setenv(VARIABLE_REHEARSAL, steps, 1);
    setenv("PYTHONHASHSEED", "1", 0);
    add_shim();
    struct sigaction action = {.sa_handler = interrupt};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGHUP, &action, NULL);
    return 0;
}

int command_rehearse(const request_t *request)
{
    rngckpt_error_t err;
    rehearsal_t rehearsal = {.argv = (const char *const *)request->paths};
    const char *steps = request->steps ? request->steps : "5";
    uint32_t count = 0;
    if (!text_to_u32(steps, &count) || count == 0 || count > REHEARSAL_STEPS_MAX
            ? error_set(&err, RNGCKPT_ERR_USAGE, "--steps takes a number from 1 to %d", REHEARSAL_STEPS_MAX)
            : prepare(&rehearsal.dir, steps, &err)) {
        print_error(&err);
        return EXIT_MISUSE;
    }
    rehearsal.before = json_array();
    rehearsal.starts = json_array();
    int status = rehearse(&rehearsal);
    path_remove_all(rehearsal.dir.text);
    json_decref(rehearsal.before);
    json_decref(rehearsal.starts);
    return status;
}
