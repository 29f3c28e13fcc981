/* A task's marks in memory: a header and two slots. A mark fills the idle slot, and then one store makes it the
 * current one, so a kill at any instruction leaves a complete mark. */
#ifndef RNGCKPT_STORE_MARK_SLOTS_H
#define RNGCKPT_STORE_MARK_SLOTS_H

#include "generators/registry.h"

#define MARK_UNSTORED_SUFFIX ".unstored"

typedef struct {
    struct slots_header *header; /* NULL until attached */
    volatile char *unforked;     /* a page that reads as 0 in a forked child */
    int fd;
    int64_t offset;
    bool own;  /* the plugin knows nothing of this memory */
    bool lost; /* the rank's last task made marks that the plugin did not store */
} mark_slots_t;

/* Map the plugin's memory, or else memory of our own. A mark that an earlier program of the task left is stored first.
 * Marks will be stored as `file`. Of the threads that attach at once, one gets the plugin's memory. */
int mark_slots_attach(mark_slots_t *slots, const char *file, uint32_t rank, uint32_t world_size, rngckpt_error_t *err);

/* Allocates nothing, and after the first mark makes no system call. */
int mark_slots_mark(mark_slots_t *slots, const registry_t *registry, int64_t step, rngckpt_error_t *err);

/* Write the last complete mark at `offset` of `fd`, if there is one, to the file that it names. */
int mark_slots_store(int fd, int64_t offset, rngckpt_error_t *err);

/* The same for a task that has ended, and note in the memory that it is done. */
int mark_slots_retire(int fd, int64_t offset, rngckpt_error_t *err);

/* Whether there is a mark that has not been retired, and its size in bytes. */
bool mark_slots_due(int fd, int64_t offset, uint64_t *size);

/* With `stored`, the memory is emptied, so that nobody stores it again. */
void mark_slots_detach(mark_slots_t *slots, bool stored);

#endif
