/* The commands of rng-ckpt, and what they share. */
#ifndef RNGCKPT_CLI_CLI_H
#define RNGCKPT_CLI_CLI_H

#include "check/subject.h"
#include "manifest/manifest.h"

#include <glob.h>

enum {
    EXIT_FINE = 0,
    EXIT_FAULT = 1, /* damaged, different or nothing found */
    EXIT_MISUSE = 2,
    EXIT_LOST = 3 /* of latest: there were saves, but none can be used */
};

typedef struct {
    char *const *paths;
    int path_count;
    bool json;
    const char *name; /* --name, or NULL */
    bool run;
    const char *timeout;    /* --timeout, or NULL */
    const char *older_than; /* --older-than, or NULL */
    bool delete;
    const char *steps; /* --steps, or NULL */
} request_t;

int command_show(const request_t *request);
int command_verify(const request_t *request);
int command_export(const request_t *request);
int command_diff(const request_t *request);
int command_latest(const request_t *request);
int command_status(const request_t *request);
int command_rehearse(const request_t *request);
int command_clean(const request_t *request);
int command_doctor(const request_t *request);
int command_doctor_task(const request_t *request);

/* Load the manifest that `path` stands for. The caller frees it in any case. */
int load_manifest(const char *path, manifest_t *manifest, rngckpt_error_t *err);

/* The same, but for a job's directory it fails if a newer save is damaged or has lost its manifest or folder. */
int load_newest(const char *path, manifest_t *manifest, rngckpt_error_t *err);

/* If the manifest is a snapshot's, check the other files of that. */
int snapshot_verify(const manifest_t *manifest, rngckpt_error_t *err);

/* The stored marks that `path` stands for: itself, those in a folder of marks, or all in a job's directory. The caller
 * frees `marks` with globfree. */
void find_marks(const char *path, glob_t *marks);

/* The starts of every program in a job's directory, as `status --json` lists them. */
json_t *status_read(const char *dir);

typedef struct {
    difference_t difference;
    int64_t agreed; /* the last step before that in which both are known to agree, or -1 */
} parting_t;

/* Compare the fingerprints in two jobs' directories. */
parting_t parting_find(const char *one, const char *other);

/* printf of one line to standard output, with control characters replaced. */
void print_line(const char *format, ...) PRINTF_LIKE(1);

/* Print and release a JSON value. */
void print_json(json_t *value);

/* Print the error on standard error. Returns EXIT_FAULT. */
int print_error(const rngckpt_error_t *err);

/* Prints warnings on standard error. */
extern const warner_t print_warning;

#endif
