/* What the plugin and the library agree on about the memory for marks.
 *
 * The plugin makes one sparse memfd for a step's tasks on a node. A task finds its part of it in MARK_VARIABLE, as
 * "<descriptor>:<index>": MARK_REGION_SIZE bytes at index * MARK_REGION_SIZE. */
#ifndef RNGCKPT_BASE_MARK_MEMORY_H
#define RNGCKPT_BASE_MARK_MEMORY_H

#include <stdint.h>

#define MARK_VARIABLE "RNGCKPT_MARK_MEMORY"
#define MARK_MEMORY_NAME "rng-ckpt-marks"
#define MARK_HEADER_SIZE (INT64_C(64) << 10)
#define MARK_SLOT_SIZE (INT64_C(64) << 20)
#define MARK_REGION_SIZE (MARK_HEADER_SIZE + 2 * MARK_SLOT_SIZE)

#endif
