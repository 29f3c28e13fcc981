/* The plugin's logic that needs no Slurm. */
#include "support.h"

#include "base/process.h"
#include "base/text.h"
#include "config.h"
#include "job_dir.h"

#include <stdlib.h>
#include <string.h>

static const char *look_up(void *arg, const char *name)
{
    for (const char *const *variable = arg; *variable; variable++)
        if (text_starts_with(*variable, name) && (*variable)[strlen(name)] == '=')
            return *variable + strlen(name) + 1;
    return NULL;
}

static void a_step_finds_its_directory(void **state)
{
    (void)state;
    static const struct {
        const char *variables[6];
        const char *dir; /* NULL for an error */
    } cases[] = {
        {{"SLURM_RNGCKPT_DIR=/d/%j-%A-%a", "SLURM_JOB_ID=7"}, "/d/7-7-4294967294"},
        {{"SLURM_RNGCKPT_DIR=/d/%A_%a", "SLURM_JOB_ID=9", "SLURM_ARRAY_JOB_ID=7", "SLURM_ARRAY_TASK_ID=2"}, "/d/7_2"},
        {{"SLURM_RNGCKPT_DIR=/%u/%x/%%j", "SLURM_JOB_USER=me", "SLURM_JOB_NAME=../%j"}, "/me/.._%j/%j"},
        {{"SLURM_RNGCKPT_DIR=/d/%x", "SLURM_JOB_NAME=.."}, "/d/_"},
        {{"SLURM_RNGCKPT_DIR=/d", "RNGCKPT_DIR=/left/over"}, "/d"},
        {{"SLURM_RNGCKPT_DIR=/d", "RNGCKPT_DIR=/the/script's", "SLURM_RNGCKPT_IN_BATCH=1"}, "/the/script's"},
        {{"SLURM_RNGCKPT_DIR=/d", "RNGCKPT_DIR=/mine", "SLURM_RNGCKPT_UNASKED=1"}, "/mine"},
        {{"SLURM_RNGCKPT_DIR=/d", "RNGCKPT_DIR=/old", "SLURM_RNGCKPT_GIVEN_RNGCKPT_DIR=/old",
          "SLURM_RNGCKPT_UNASKED=1"},
         "/d"},
        {{"SLURM_RNGCKPT_DIR=/d/%x", "SLURM_RNGCKPT_IN_BATCH=/d/script"}, "/d/script"},
        {{"SLURM_RNGCKPT_DIR=/d/%%j-%A", "SLURM_ARRAY_JOB_ID=7", "SLURM_ARRAY_TASK_ID=2"}, "/d/%j-7/task-2"},
        {{"SLURM_RNGCKPT_DIR=relative"}, NULL},
        {{"SLURM_RNGCKPT_DIR=/%s"}, NULL},
        {{"SLURM_RNGCKPT_DIR=/%"}, NULL},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        path_t dir;
        rngckpt_error_t err;
        int code = job_dir_used(&dir, look_up, (void *)cases[i].variables, &err);
        assert_int_equal(code, cases[i].dir ? 0 : RNGCKPT_ERR_USAGE);
        if (cases[i].dir)
            assert_string_equal(dir.text, cases[i].dir);
    }
}

static void a_pattern_is_made_absolute_and_checked(void **state)
{
    path_t pattern;
    path_t expected;
    rngckpt_error_t err;
    assert_int_equal(pattern_make(&pattern, "./a//%j/", &err), 0);
    assert_non_null(realpath(*state, expected.text));
    assert_true(text_starts_with(pattern.text, expected.text));
    assert_string_equal(pattern.text + strlen(expected.text), "/a/%j");
    assert_int_equal(pattern_check_access(&pattern, &err), 0);
    assert_false(path_exists("a"));
    write_text("a", "");
    assert_int_equal(pattern_check_access(&pattern, &err), RNGCKPT_ERR_IO);
    assert_says(err.text, "/a is not a directory");
}

static void count(void *arg, const char *text)
{
    assert_says(text, "in plugstack.conf");
    ++*(int *)arg;
}

static void good_arguments_count_and_bad_ones_are_ignored(void **state)
{
    (void)state;
    char *arguments[] = {"dir=/s/%u",   "default=on", "python=off", "timeout=2.5", "helper_timeout=4", "dir=%q",
                         "default=yes", "timeout=0",  "shim=here",  "pyhton=on",   "default"};
    int complaints = 0;
    config_t config = config_parse(COUNT(arguments), arguments, &(warner_t){count, &complaints});
    assert_int_equal(complaints, 6);
    assert_string_equal(config.dir, "/s/%u");
    assert_string_equal(config.timeout, "2.5");
    assert_string_equal(config.shim, SHIM_DIR);
    assert_true(config.on_by_default && !config.python && config.helper_timeout == 4);
}

static void a_helper_is_bounded_in_time_and_output(void **state)
{
    (void)state;
    static const struct {
        const char *argv[4];
        double timeout;
        int status;
        const char *output;
    } cases[] = {
        {{"echo", "$HOME; %n"}, 60, 0, "$HOME; "},
        {{"sh", "-c", "echo no >&2; exit 3"}, 60, 3, "no\n"},
        {{"sh", "-c", "kill -9 $$"}, 60, 137, ""},
        {{"/missing"}, 60, 127, ""},
        {{"sleep", "600"}, 0.1, -1, ""},
        {{"sh", "-c", "exec >&- 2>&-; kill -STOP $$"}, 0.1, -1, ""},
        {{"yes"}, 1, -1, "y\ny\ny\ny"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        char output[8];
        rngckpt_error_t err;
        process_t process = {.argv = cases[i].argv, .timeout = cases[i].timeout};
        assert_int_equal(process_run(&process, output, sizeof output, &err), cases[i].status);
        assert_string_equal(output, cases[i].output);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_step_finds_its_directory),
        TEST(a_pattern_is_made_absolute_and_checked),
        TEST(good_arguments_count_and_bad_ones_are_ignored),
        TEST(a_helper_is_bounded_in_time_and_output),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
