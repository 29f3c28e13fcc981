/* Finding the plugin's line in plugstack.conf, by the rules of Slurm's own reader. */
#include "base/text.h"
#include "doctor.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>

enum {
    DEPTH_MAX = 8
};

typedef struct {
    report_t *report;
    plugin_line_t *line; /* the first that names the plugin */
    bool faulty;
} search_t;

static void read_file(search_t *search, const char *path, int depth);

/* NOLINTNEXTLINE(misc-no-recursion): DEPTH_MAX bounds it */
static void include(search_t *search, const char *from, const char *pattern, int depth)
{
    rngckpt_error_t err;
    path_t full;
    glob_t found;
    const char *slash = pattern[0] == '/' ? NULL : strrchr(from, '/');
    if (path_format(&full, &err, "%.*s%s", slash ? (int)(slash - from) + 1 : 0, from, pattern) ||
        glob(full.text, 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc && !search->faulty; i++)
        read_file(search, found.gl_pathv[i], depth + 1);
    globfree(&found);
}

static void keep_line(plugin_line_t *line, const char *plugin, const char *arguments)
{
    char *rest = NULL;
    text_format(line->text, sizeof line->text, "%s %s", plugin, arguments ? arguments : "");
    line->plugin = strtok_r(line->text, " \t\n", &rest);
    for (char *word; (word = strtok_r(NULL, " \t\n", &rest));)
        line->arguments[line->argument_count++] = word;
}

static void judge_line(search_t *search, const char *where, const char *kind, const char *plugin, const char *arguments)
{
    report_t *report = search->report;
    if (search->line->plugin) {
        report_add(report, "plugstack", VERDICT_FAIL, "remove one of the lines", "%s names the plugin a second time",
                   where);
        return;
    }
    keep_line(search->line, plugin, arguments);
    if (strcmp(kind, "optional") == 0)
        report_add(report, "plugstack", VERDICT_OK, NULL, "%s", where);
    else if (strcmp(kind, "required") == 0)
        report_add(report, "plugstack", VERDICT_WARN, "change required to optional",
                   "%s makes the plugin required, so slurmd will not start after an upgrade of Slurm", where);
    else
        report_add(report, "plugstack", VERDICT_FAIL, "start the line with optional", "%s starts with \"%s\"", where,
                   kind);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void read_file(search_t *search, const char *path, int depth)
{
    char text[PATH_MAX];
    char where[PATH_MAX + 16];
    if (depth > DEPTH_MAX) {
        report_add(search->report, "plugstack", VERDICT_FAIL, "remove the include that leads back to it",
                   "%s includes itself", path);
        search->faulty = true;
        return;
    }
    FILE *file = fopen(path, "re");
    if (!file && errno != ENOENT) {
        report_add(search->report, "plugstack", VERDICT_FAIL, "let every user read it", "cannot read %s: %s", path,
                   strerror(errno));
        search->faulty = true;
    }
    for (int number = 1; file && !search->faulty && fgets(text, sizeof text, file); number++) {
        char *rest = NULL;
        text[strcspn(text, "#")] = '\0';
        const char *kind = strtok_r(text, " \t\n", &rest);
        const char *name = kind ? strtok_r(NULL, " \t\n", &rest) : NULL;
        text_format(where, sizeof where, "%s:%d", path, number);
        if (name && strcmp(kind, "include") == 0)
            include(search, path, name, depth);
        else if (name && (strcmp(name, "rng_ckpt.so") == 0 || text_ends_with(name, "/rng_ckpt.so")))
            judge_line(search, where, kind, name, rest);
    }
    if (file)
        (void)fclose(file);
}

bool check_plugstack(report_t *report, const site_t *site, plugin_line_t *line)
{
    search_t search = {report, line, false};
    char fix[2 * PATH_MAX];
    const char *path = site->plugstack.text;
    read_file(&search, path, 0);
    if (line->plugin || search.faulty)
        return line->plugin != NULL;
    if (site->has_option) {
        report_add(report, "plugstack", VERDICT_WARN, "run doctor on a node that has Slurm's files, to check the line",
                   "sbatch has --rng-ckpt, but not from %s", path);
        return false;
    }
    bool installed = path_exists(PLUGIN_PATH);
    text_format(fix, sizeof fix, "%sadd the line \"optional %s\" to it on every login and compute node",
                installed ? "" : "have an admin install the plugin and ", installed ? PLUGIN_PATH : "rng_ckpt.so");
    report_add(report, "plugstack", VERDICT_FAIL, fix, "%s does not name rng_ckpt.so", path);
    return false;
}

static void complain(void *report, const char *text)
{
    report_add(report, "arguments", VERDICT_FAIL, "correct or remove it; rng_ckpt(8) lists the arguments", "%s", text);
}

config_t check_arguments(report_t *report, const plugin_line_t *line)
{
    report_t own = {.findings = report->findings};
    config_t config = config_parse(line->argument_count, line->arguments, &(warner_t){complain, &own});
    if (!own.failed)
        report_add(report, "arguments", VERDICT_OK, NULL, "dir=%s default=%s python=%s helper_timeout=%g%s%s",
                   config.dir, config.on_by_default ? "on" : "off", config.python ? "on" : "off", config.helper_timeout,
                   config.timeout ? " timeout=" : "", config.timeout ? config.timeout : "");
    report->failed |= own.failed;
    return config;
}
