/* Shared by the benchmarks in C, which print rows of one Markdown table. */
#ifndef RNGCKPT_BENCH_MEASURE_H
#define RNGCKPT_BENCH_MEASURE_H

#include <rngckpt.h>
#include <rngckpt_private.h>

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    STATE_SIZE = 10240
};

static rngckpt_error_t err;

static inline void check(int failed)
{
    if (!failed)
        return;
    if (err.code)
        (void)fprintf(stderr, "%s\n", err.text);
    else
        perror("bench");
    exit(1);
}

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static inline void fill(unsigned char *state, size_t size, uint64_t seed)
{
    for (size_t i = 0; i < size; i++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        state[i] = (unsigned char)(seed >> 56);
    }
}

static inline int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

/* Sorts the values. */
static inline double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, by_value);
    return (values[count / 2] + values[(count - 1) / 2]) / 2;
}

/* Medians in `unit`, of which a second has `scale`, with the quartiles of the ratio in paired turns. */
static inline void print_ratio(const char *what, double *ours, double *peer, size_t count, double scale,
                               const char *unit)
{
    double *ratios = calloc(count, sizeof *ratios);
    check(!ratios);
    for (size_t i = 0; i < count; i++)
        ratios[i] = ours[i] / peer[i];
    double ratio = median(ratios, count);
    printf("| %s | %.3g %s | %.3g %s | %.2fx (%.2f to %.2f) |\n", what, median(ours, count) * scale, unit,
           median(peer, count) * scale, unit, ratio, ratios[count / 4], ratios[count * 3 / 4]);
    (void)fflush(stdout);
    free(ratios);
}

/* As durable as a manifest: a temporary file, one write, fsync, rename, and fsync of the directory. */
static inline void write_durably(const char *data, size_t size)
{
    int fd = open("peer.tmp", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    for (ssize_t written; size; size -= (size_t)written, data += written)
        check((written = write(fd, data, size)) <= 0);
    check(fsync(fd) || close(fd) || rename("peer.tmp", "peer"));
    fd = open(".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    check(fsync(fd) || close(fd));
}

/* What follows `field` on its line of /proc/PID/status, or "". Valid until the next call. */
static inline const char *status_field(int pid, const char *field)
{
    static char text[256];
    const char *value = NULL;
    (void)snprintf(text, sizeof text, "/proc/%d/status", pid);
    FILE *file = fopen(text, "r");
    check(!file);
    while (!value && fgets(text, sizeof text, file))
        if (strncmp(text, field, strlen(field)) == 0)
            value = text + strlen(field);
    (void)fclose(file);
    return value ? value : "";
}

static inline double megabytes(int pid, const char *field)
{
    return strtod(status_field(pid, field), NULL) * 1024 / 1e6;
}

#endif
