/* Processes: running a program, without a shell, under a time limit. */
#ifndef RNGCKPT_BASE_PROCESS_H
#define RNGCKPT_BASE_PROCESS_H

#include "base/error.h"

#include <stdbool.h>
#include <sys/types.h>

typedef struct {
    const char *const *argv; /* argv[0] is looked up in PATH unless it has a slash */
    const char *const *envp; /* NULL for the caller's */
    double timeout;
    int input; /* a descriptor for standard input; 0 for /dev/null */
    /* Runs in the child, where only async-signal-safe calls are allowed. If it returns false nothing is run. */
    bool (*prepare)(const void *arg);
    const void *arg;
} process_t;

/* Wait for the program's end and give its exit status (128 + N after signal N; 127 if it could not start), or -1 with
 * `err` set. `output` gets as much of its standard output and error as fits, and a NUL. The program inherits no other
 * descriptor. One that runs out of time is killed, and is not waited for if it is stuck in the kernel. */
int process_run(const process_t *process, char *output, size_t size, rngckpt_error_t *err);

/* Run a command that should succeed. Otherwise `err` says that it cannot be run, or has its first line. */
int process_check(const process_t *process, char *output, size_t size, rngckpt_error_t *err);
int process_ask(const char *const *argv, double timeout, char *output, size_t size, rngckpt_error_t *err);

/* Start the program with `output` as its standard output and error, and give its pid, or -1. The caller reaps it. */
pid_t process_start(const process_t *process, int output);

/* A `prepare` for a program that the job's signals must not end. */
bool process_block_signals(const void *unused);

/* Close this descriptor and all above it. */
void process_close_from(int first);

/* The parent of a process, or 0 if that cannot be told. `name` gets the name of the process itself. */
pid_t process_parent(pid_t pid, char name[16]);

/* Seconds since this process began, or a year if that cannot be told. */
double process_age(void);

#endif
