/* rng-ckpt: the command line. */
#include "base/text.h"
#include "cli.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

static const struct command {
    const char *name;
    const char *operands;
    const char *summary; /* NULL keeps it out of the help */
    int least;
    int most;
    const char *options; /* the letters, from `options` below, of those that it takes */
    int (*run)(const request_t *request);
} commands[] = {
    {"show", "PATH", "the step, and each rank's states", 1, 1, "j", command_show},
    {"verify", "PATH...", "check every rank's checksum", 1, INT_MAX, "j", command_verify},
    {"export", "PATH", "the manifest's JSON on standard output", 1, 1, "j", command_export},
    {"diff", "PATH PATH", "what differs on which ranks, and at which step two jobs parted", 2, 2, "j", command_diff},
    {"status", "[DIR]", "a job's starts, saves and verdicts", 0, 1, "j", command_status},
    {"rehearse", "-- COMMAND", "try whether a command resumes exactly", 1, INT_MAX, "s", command_rehearse},
    {"latest", "[DIR]", "the newest complete checkpoint that a job saved", 0, 1, "jn", command_latest},
    {"clean", "[DIR...]", "list old job directories, and with --delete remove their files", 0, INT_MAX, "jod",
     command_clean},
    {"doctor", "[DIR]", "check the installation, and say how to mend it", 0, 1, "jrt", command_doctor},
    {"doctor-task", "", NULL, 0, 0, "", command_doctor_task},
};

static const struct option options[] = {
    {"json", no_argument, NULL, 'j'},
    {"name", required_argument, NULL, 'n'},
    {"run", no_argument, NULL, 'r'},
    {"timeout", required_argument, NULL, 't'},
    {"older-than", required_argument, NULL, 'o'},
    {"delete", no_argument, NULL, 'd'},
    {"steps", required_argument, NULL, 's'},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, 'V'},
    {0},
};

static int help(void)
{
    print_line("Usage: rng-ckpt COMMAND [OPTION...]");
    print_line("%s", "");
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
        if (commands[i].summary)
            print_line("  %-9s%-11s %s", commands[i].name, commands[i].operands, commands[i].summary);
    (void)fputs("\nPATH is a manifest, a checkpoint with a sidecar, a Lightning checkpoint or a job's directory;\n"
                "show and verify also read marks. DIR is that of --rng-ckpt; the default is $RNGCKPT_DIR.\n"
                "For clean it may also be a folder of such directories, by default the current one.\n\n"
                "  --json             print JSON\n"
                "  --name NAME        for latest: only the program with this RNGCKPT_NAME\n"
                "  --older-than DAYS  for clean: directories unchanged for this long, not 30 days\n"
                "  --delete           for clean: remove rng-ckpt's files from them\n"
                "  --steps N          for rehearse: compare N steps, not 5\n"
                "  --run              for doctor: also submit a job of two nodes, requeue it and compare its results\n"
                "  --timeout S        for doctor --run: cancel that job after S seconds, not 900\n"
                "  --help, --version\n\n"
                "Exit status: 0 fine or equal; 1 damaged, different or nothing found; 2 misuse.\n"
                "latest gives 1 only if nothing was saved, and 3 if the saves are damaged, lost or unreadable.\n"
                "status gives 1 if a resume was not exact. So does rehearse, and 2 if it could not tell.\n",
                stdout);
    return EXIT_FINE;
}

static int misuse(const char *problem, const char *subject)
{
    rngckpt_error_t err;
    error_format(&err, RNGCKPT_ERR_USAGE, "%s%s; see rng-ckpt --help", problem, subject);
    print_error(&err);
    return EXIT_MISUSE;
}

static int dispatch(const char *name, const char *letters, const request_t *request)
{
    if (strcmp(name, "help") == 0)
        return help();
    for (const struct command *command = commands; command < commands + sizeof commands / sizeof *commands; command++) {
        if (strcmp(command->name, name) != 0)
            continue;
        for (const struct option *option = options; option->name; option++)
            if (strchr(letters, option->val) && !strchr(command->options, option->val))
                return misuse("this command does not take --", option->name);
        if (request->path_count < command->least || request->path_count > command->most)
            return misuse("this command takes ", *command->operands ? command->operands : "no path");
        return command->run(request);
    }
    return misuse("there is no command ", name);
}

static int run(int argc, char **argv)
{
    request_t request = {0};
    char letters[sizeof options / sizeof *options] = "";
    opterr = 0;
    for (int letter, before = optind; (letter = getopt_long(argc, argv, ":h", options, NULL)) != -1; before = optind) {
        if (letter == 'h')
            return help();
        if (letter == 'V') {
            print_line("rng-ckpt %s", rngckpt_version());
            return EXIT_FINE;
        }
        /* Within a group such as -xy, optind has not yet moved. */
        if (letter == '?' && optopt && (optind == before || !text_starts_with(argv[optind - 1], "--")))
            return misuse("there is no option ", (char[]){'-', (char)optopt, '\0'});
        if (letter == ':' || letter == '?')
            return misuse(letter == ':' ? "a value is missing after " : "there is no option ", argv[optind - 1]);
        request.json |= letter == 'j';
        request.name = letter == 'n' ? optarg : request.name;
        request.run |= letter == 'r';
        request.timeout = letter == 't' ? optarg : request.timeout;
        request.older_than = letter == 'o' ? optarg : request.older_than;
        request.steps = letter == 's' ? optarg : request.steps;
        request.delete |= letter == 'd';
        if (!strchr(letters, letter))
            letters[strlen(letters)] = (char)letter;
    }
    if (optind == argc)
        return misuse("a command is missing", "");
    request.paths = argv + optind + 1;
    request.path_count = argc - optind - 1;
    return dispatch(argv[optind], letters, &request);
}

int main(int argc, char **argv)
{
    rngckpt_error_t err;
    int status = run(argc, argv);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    (void)error_errno(&err, "cannot write to standard output");
    return print_error(&err);
}
