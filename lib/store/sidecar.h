/* Where a checkpoint's manifest lives, and which of the two that a name may have belongs to the file now there.
 *
 * A program saves and then renames its checkpoint into place. Killed in between, it leaves a manifest that is newer
 * than the checkpoint. So a manifest notes the file that it is about to replace, and the one before it is kept. */
#ifndef RNGCKPT_STORE_SIDECAR_H
#define RNGCKPT_STORE_SIDECAR_H

#include "manifest/manifest.h"

typedef struct {
    path_t checkpoint; /* "" if the manifest is all there is */
    path_t current;
    path_t previous;
    bool inside; /* the manifests are in the checkpoint, which is a directory */
} sidecar_t;

int sidecar_of_checkpoint(sidecar_t *sidecar, const char *checkpoint, rngckpt_error_t *err);

/* The same for a reader. A checkpoint that is a link has its target's manifest, unless it was saved under its own name
 * since the link was made. */
int sidecar_find(sidecar_t *sidecar, const char *checkpoint, rngckpt_error_t *err);
int sidecar_in_dir(sidecar_t *sidecar, const char *dir, const char *name, rngckpt_error_t *err);

bool sidecar_exists(const sidecar_t *sidecar);
stamp_t sidecar_stamp(const sidecar_t *sidecar);

/* Complete `head` and store the manifest, whose folder exists. `foreign` is the stamp of a checkpoint known to come
 * from an earlier run. */
int sidecar_write(const sidecar_t *sidecar, head_t *head, const stamp_t *foreign, const rngckpt_buffer_t *entries,
                  rngckpt_error_t *err);

/* Load the manifest for `step`, or with RNGCKPT_ANY_STEP that of the checkpoint now in place. A checkpoint that has no
 * sidecar may hold its manifest. Returns RNGCKPT_NONE if there is none. The caller frees `manifest` in any case. */
int sidecar_load(const sidecar_t *sidecar, int64_t step, manifest_t *manifest, rngckpt_error_t *err);

/* Load one file: a manifest, or a file from torch.save that holds one. */
int sidecar_load_file(const char *path, manifest_t *manifest, rngckpt_error_t *err);

/* For a caller that has not named the step: a program that writes first may have been killed before it saved. */
void sidecar_warn_if_changed(const sidecar_t *sidecar, const head_t *head, const warner_t *warner);

/* Refuse a manifest that is not for `step`. */
int sidecar_check_step(const manifest_t *manifest, int64_t step, rngckpt_error_t *err);

#endif
