#ifndef RNGCKPT_STORE_TORCH_FILE_H
#define RNGCKPT_STORE_TORCH_FILE_H

#include "store/file.h"

/* Replace the content of `text` with the manifest inside a file from torch.save. No tensor is read, and nothing is
 * unpickled. Returns RNGCKPT_NONE if it has no manifest. */
int torch_file_read_manifest(const file_t *file, bytes_t *text, rngckpt_error_t *err);

#endif
