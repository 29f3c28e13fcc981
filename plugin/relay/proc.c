#include "relay/proc.h"

#include "base/path.h"
#include "base/stop_signals.h"
#include "base/text.h"
#include "relay/bash.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool read_file(pid_t pid, const char *name, char *text, size_t size)
{
    char path[64];
    text_format(path, sizeof path, "/proc/%d/%s", pid, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : read(fd, text, size - 1);
    if (fd >= 0)
        close(fd);
    text[got > 0 ? got : 0] = '\0';
    return got > 0;
}

static uint64_t read_set(const char *text, const char *key)
{
    const char *line = strstr(text, key);
    return line ? strtoull(line + strlen(key), NULL, 16) : 0;
}

proc_status_t proc_status(pid_t pid)
{
    char text[32768]; /* the list of groups comes first, and can be long */
    if (!read_file(pid, "status", text, sizeof text))
        return (proc_status_t){0};
    return (proc_status_t){.known = strstr(text, "\nSigCgt:") != NULL,
                           .alive = !strstr(text, "\nState:\tZ") && !strstr(text, "\nState:\tX"),
                           .caught = read_set(text, "\nSigCgt:"),
                           .ignored = read_set(text, "\nSigIgn:"),
                           .blocked = read_set(text, "\nSigBlk:")};
}

long proc_system_call(pid_t thread)
{
    char text[32];
    char *end = NULL;
    long number = read_file(thread, "syscall", text, sizeof text) ? strtol(text, &end, 10) : -1;
    return end == text ? -1 : number;
}

bool proc_handles(pid_t pid, const proc_status_t *status, int number)
{
    return status->caught & signal_bit(number) ? !bash_lacks_trap(pid, number)
                                               : proc_system_call(pid) == SYS_rt_sigtimedwait;
}

bool proc_waits_for_child(pid_t pid)
{
    long number = proc_system_call(pid);
    return number == SYS_wait4 || number == SYS_waitid;
}

/* Bit N is set if the process began with the Nth of the launchers' variables. */
static unsigned rank_variables(pid_t pid)
{
    static const char *const starts[] = {"LOCAL_RANK=", "PMI_RANK=", "OMPI_COMM_WORLD_RANK="};
    char path[64];
    char *variable = NULL;
    size_t room = 0;
    unsigned found = 0;
    text_format(path, sizeof path, "/proc/%d/environ", pid);
    FILE *file = fopen(path, "re");
    while (file && getdelim(&variable, &room, '\0', file) > 0)
        for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
            found |= (unsigned)text_starts_with(variable, starts[i]) << i;
    if (file)
        (void)fclose(file);
    free(variable);
    return found;
}

bool proc_was_given_rank(pid_t descendant, pid_t ancestor)
{
    return (rank_variables(descendant) & ~rank_variables(ancestor)) != 0;
}

bool proc_kill_children(void)
{
    char name[32];
    char text[4096];
    char *rest = text;
    uint32_t pid = 0;
    text_format(name, sizeof name, "task/%d/children", getpid());
    bool any = read_file(getpid(), name, text, sizeof text);
    /* A number without a space after it was cut off. */
    for (const char *word; (word = strsep(&rest, " ")) && rest;)
        if (text_to_u32(word, &pid) && pid > 1)
            kill((pid_t)pid, SIGKILL);
    return any;
}

bool proc_is_shell(pid_t pid)
{
    static const char *const shells[] = {"/sh", "/bash", "/dash", "/zsh", "/ksh", "/ksh93", "/mksh", "/csh", "/tcsh"};
    char link[64];
    path_t program = {""};
    text_format(link, sizeof link, "/proc/%d/exe", pid);
    if (readlink(link, program.text, sizeof program.text - 1) < 0)
        return false;
    for (size_t i = 0; i < sizeof shells / sizeof *shells; i++)
        if (text_ends_with(program.text, shells[i]))
            return true;
    return false;
}
