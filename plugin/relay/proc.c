#include "relay/proc.h"

#include "base/path.h"
#include "base/text.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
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
