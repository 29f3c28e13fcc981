/* doctor: the order of the checks, and those of what a task needs. */
#include "doctor.h"

#include "base/process.h"
#include "base/text.h"
#include "pattern.h"

#include <string.h>
#include <unistd.h>

static void check_helper(report_t *report, const config_t *config)
{
    if (access(config->helper, X_OK) == 0 && !path_is_dir(config->helper))
        report_add(report, "helper", VERDICT_OK, NULL, "%s", config->helper);
    else
        report_add(report, "helper", VERDICT_FAIL,
                   "install task-exit there for every user to run, or give its path as helper= in plugstack.conf",
                   "%s cannot be run, so marks are lost and a job that stops on the stop signal is not requeued",
                   config->helper);
}

static void check_directory(report_t *report, const char *dir)
{
    rngckpt_error_t err;
    path_t pattern;
    if (pattern_make(&pattern, dir, &err) || pattern_check_access(&pattern, &err))
        report_add(report, "directory", VERDICT_FAIL,
                   "choose one that you can write, with --rng-ckpt=DIR, or with dir= in plugstack.conf for all users",
                   "%s", err.text);
    else
        report_add(report, "directory", VERDICT_OK, NULL, "%s can be written", pattern.text);
}

static const char *last_line(char *output)
{
    size_t size = strlen(output);
    while (size && output[size - 1] == '\n')
        output[--size] = '\0';
    const char *start = strrchr(output, '\n');
    return start ? start + 1 : output;
}

/* `shim` is NULL if tasks do not get it. Without it, only a package that the user has installed can be found. */
static void check_python(report_t *report, const char *shim)
{
    static const char program[] = "import sys\n"
                                  "if sys.version_info < (3, 9): sys.exit(3)\n"
                                  "sys.path[:] = [each for each in sys.path if each] + sys.argv[1:]\n"
                                  "if sys.argv[1:]: __import__('rngckpt_start').load('rngckpt')\n"
                                  "import rngckpt._native.library\n"
                                  "rngckpt._native.library.load()\n"
                                  "print(rngckpt.__path__[0])\n";
    rngckpt_error_t err;
    path_t file;
    char output[8192];
    if (shim && (path_format(&file, &err, "%s/rngckpt_shim.py", shim) || access(file.text, R_OK) != 0)) {
        report_add(report, "python", VERDICT_FAIL,
                   "install it there for every user to read, or set shim= or python=off in plugstack.conf",
                   "the shim is not in %s, so a Lightning Trainer gets no callback", shim);
        return;
    }
    process_t python = {.argv = (const char *[]){"python3", "-Bc", program, shim, NULL}, .timeout = DOCTOR_PATIENCE};
    int status = process_run(&python, output, sizeof output, &err);
    const char *said = status < 0 ? err.text : last_line(output);
    if (status == 0)
        report_add(report, "python", VERDICT_OK, NULL, "python3 loads %s and its library", said);
    else if (status == 127 || status == 3)
        report_add(report, "python", VERDICT_WARN, "run doctor with the Python of your jobs first on PATH",
                   "not checked: python3 is %s", status == 3 ? "older than 3.9" : "not on PATH");
    else if (!shim && strstr(said, "No module named 'rngckpt'"))
        report_add(report, "python", VERDICT_WARN, "install rng-ckpt with pip, if you use Python",
                   "python3 has no rngckpt, and no plugin adds it");
    else
        report_add(report, "python", VERDICT_FAIL,
                   "install rng-ckpt again: with pip if you have a copy of your own, or else the site's",
                   "python3 cannot load rngckpt: %s", said);
}

static void check_all(report_t *report, const request_t *request, double timeout)
{
    site_t site = {0};
    plugin_line_t line = {0};
    bool has_slurm = check_slurm(report, &site);
    bool listed = has_slurm && check_plugstack(report, &site, &line);
    const config_t defaults = config_parse(0, NULL, NULL);
    config_t config = listed ? check_arguments(report, &line) : defaults;
    built_in_t built_in = {{HELPER_PATH}, {SHIM_DIR}};
    if (listed && check_plugin(report, &site, line.plugin, &built_in))
        check_option(report, &site);
    config.helper = config.helper == defaults.helper ? built_in.helper.text : config.helper;
    config.shim = config.shim == defaults.shim ? built_in.shim.text : config.shim;
    if (listed)
        check_helper(report, &config);
    if (has_slurm && !config.pmix)
        report_add(report, "pmix", VERDICT_OK, NULL, "not needed: pmix=off, so ranks meet through the job's directory");
    else if (has_slurm)
        check_pmix(report, &site);
    check_directory(report, request->path_count ? request->paths[0] : config.dir);
    check_python(report, listed && config.python ? config.shim : NULL);
    if (request->run && has_slurm)
        check_run(report, &site, timeout);
}

int command_doctor(const request_t *request)
{
    rngckpt_error_t err;
    double timeout = 900;
    if (request->timeout && (!request->run || !text_to_seconds(request->timeout, &timeout))) {
        error_format(&err, RNGCKPT_ERR_USAGE, "--timeout goes with --run, and takes a positive number of seconds");
        print_error(&err);
        return EXIT_MISUSE;
    }
    report_t report = {.findings = request->json ? json_array() : NULL};
    check_all(&report, request, timeout);
    if (request->json)
        print_json(json_pack("{sb so}", "ok", !report.failed, "checks", report.findings));
    return report.failed ? EXIT_FAULT : EXIT_FINE;
}
