/* Everything in a manifest but its ranks. */
#ifndef RNGCKPT_MANIFEST_HEAD_H
#define RNGCKPT_MANIFEST_HEAD_H

#include "base/job.h"
#include "manifest/json.h"

#define CHECKS_SUFFIX ".checks" /* of the folder that a head names */
#define FORMAT_MANIFEST "rng-ckpt"
#define FORMAT_MARK "rng-ckpt-mark"

/* What a rank's checksum ties its states to. */
typedef struct {
    char id[128];
    int64_t step;
    uint32_t world_size;
} save_t;

/* Tells one version of a checkpoint file from the next; "" for no file. */
typedef struct {
    char text[80];
} stamp_t;

typedef struct {
    save_t save;
    char exchange[64];
    job_t job;
    char time[32];
    char run[64];     /* the id of the run that resumes from it by itself, or "" */
    char checks[600]; /* the folder that has the fingerprints of the next steps, or "" */
    stamp_t replaces; /* the checkpoint that had this name at the save, and was still to be overwritten */
    stamp_t follows;  /* or, if the program writes before it saves, the checkpoint that it had just written */
} head_t;

void head_set_time(head_t *head);

/* Append the first line, which ends with the opening of the list of ranks. */
void head_write(const head_t *head, const char *format, bytes_t *out);

/* What follows the last rank. */
#define MANIFEST_END "\n]}\n"

/* Append a whole document that has no ranks, and says why. */
void head_write_placeholder(const char *reason, bytes_t *out);

/* The same with a head, for a save whose entries lie elsewhere. */
void head_write_reference(const head_t *head, const char *reason, bytes_t *out);
bool head_read_reference(const bytes_t *text, head_t *head);

/* Returns RNGCKPT_NONE for a placeholder. */
int head_read(const json_t *root, const char *format, head_t *head, rngckpt_error_t *err);

#endif
