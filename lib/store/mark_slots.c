#include "store/mark_slots.h"

#include "base/mark_memory.h"
#include "base/path.h"
#include "base/text.h"
#include "store/file.h"
#include "store/mark_file.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* The site's plugin reads what a user's newer or older library wrote: another layout needs another magic. */
static const char magic[8] = "RNGMARK1";

struct slots_header {
    char magic[8];
    _Atomic uint64_t marks; /* how many are complete; the last is in slot marks % 2 */
    struct {
        int64_t step;
        uint64_t size;
    } slots[2];
    uint32_t rank;
    uint32_t world_size;
    int32_t writer; /* its pid */
    path_t file;
    uint64_t retired; /* the value of `marks` when the plugin's helper stored the last one */
};

/* A slot is a run of these. The name and the kind follow, each with a NUL, and then the data; the data and the next
 * item start on a cache line. */
typedef struct {
    uint32_t name_size;
    uint32_t kind_size;
    uint64_t size;
} item_t;

static size_t aligned(size_t size)
{
    return (size + 63) & ~(size_t)63;
}

static int64_t slot_offset(uint64_t marks)
{
    return MARK_HEADER_SIZE + (int64_t)(marks % 2) * MARK_SLOT_SIZE;
}

/* A flag file stands beside the stored mark from a task's first mark until its last is stored. */
static path_t unstored_flag(const char *file)
{
    path_t flag;
    if (path_format(&flag, &(rngckpt_error_t){0}, "%s" MARK_UNSTORED_SUFFIX, file))
        flag.text[0] = '\0';
    return flag;
}

__attribute__((cold, noinline)) static void flag_unstored(const char *file)
{
    file_touch(unstored_flag(file).text, &(rngckpt_error_t){0});
}

int mark_slots_mark(mark_slots_t *slots, const registry_t *registry, int64_t step, rngckpt_error_t *err)
{
    struct slots_header *header = slots->header;
    uint64_t marks = atomic_load_explicit(&header->marks, memory_order_relaxed) + 1;
    char *slot = (char *)header + slot_offset(marks);
    size_t used = 0;
    for (size_t i = 0; i < registry->count; i++) {
        const generator_t *generator = &registry->items[i];
        size_t data = aligned(used + sizeof(item_t) + generator->name_size + generator->kind_size);
        size_t size = data < MARK_SLOT_SIZE ? MARK_SLOT_SIZE - data : 0;
        if (size && generator_get(generator, slot + data, &size, err))
            return err->code;
        if (data >= MARK_SLOT_SIZE || size > MARK_SLOT_SIZE - data)
            return error_set(err, RNGCKPT_ERR_LIMIT, "\"%s\" takes a mark past the limit of %d MiB", generator->name,
                             (int)(MARK_SLOT_SIZE >> 20));
        item_t item = {(uint32_t)generator->name_size, (uint32_t)generator->kind_size, size};
        memcpy(slot + used, &item, sizeof item);
        memcpy(slot + used + sizeof item, generator->name, generator->name_size);
        memcpy(slot + used + sizeof item + generator->name_size, generator->kind, generator->kind_size);
        used = aligned(data + size);
    }
    header->slots[marks % 2].step = step;
    header->slots[marks % 2].size = used;
    atomic_store_explicit(&header->marks, marks, memory_order_release);
    atomic_thread_fence(memory_order_release); /* the next mark's copying stays behind that store */
    if (marks == 1 && !slots->own)
        flag_unstored(header->file.text);
    return 0;
}

static int malformed(rngckpt_error_t *err)
{
    return error_set(err, RNGCKPT_ERR_DAMAGED, "the marks in memory are overwritten, or from another release");
}

static int parse_slot(const bytes_t *slot, states_t *states, rngckpt_error_t *err)
{
    for (size_t at = 0; at < slot->size;) {
        item_t item;
        if (slot->size - at < sizeof item)
            return malformed(err);
        memcpy(&item, slot->data + at, sizeof item);
        size_t data = aligned(at + sizeof item + item.name_size + item.kind_size);
        if (data > slot->size || item.size > slot->size - data)
            return malformed(err);
        const char *name = slot->data + at + sizeof item;
        rngckpt_state_t state = {name, name + item.name_size, slot->data + data, item.size};
        if (states_add(states, &state, err))
            return err->code;
        at = aligned(data + item.size);
    }
    return states_sort(states, err);
}

/* A child of the ended task may still be marking. The slot is complete if no mark was completed while it was copied. */
static int copy_last(int fd, int64_t offset, struct slots_header *header, bytes_t *slot, rngckpt_error_t *err)
{
    for (int tries = 0; tries < 10000; tries++) {
        uint64_t before = 0;
        uint64_t after = 0;
        const off_t counter = offset + (off_t)offsetof(struct slots_header, marks);
        if (pread(fd, &before, sizeof before, counter) < 0 ||
            pread(fd, header, sizeof *header, offset) != sizeof *header)
            return error_errno(err, "cannot read the marks in memory");
        if (!before)
            return RNGCKPT_NONE;
        uint64_t size = header->slots[before % 2].size;
        if (memcmp(header->magic, magic, sizeof magic) != 0 || size > MARK_SLOT_SIZE)
            return malformed(err);
        bytes_cut(slot, 0);
        if (!bytes_extend(slot, size))
            return error_memory(err);
        if (pread(fd, slot->data, size, offset + slot_offset(before)) != (ssize_t)size ||
            pread(fd, &after, sizeof after, counter) < 0)
            return error_errno(err, "cannot read the marks in memory");
        if (before == after)
            return 0;
    }
    return error_set(err, RNGCKPT_ERR_BUSY, "a live process is still writing marks");
}

static int store(int fd, int64_t offset, struct slots_header *header, rngckpt_error_t *err)
{
    bytes_t slot = {0};
    states_t states = {0};
    int code = copy_last(fd, offset, header, &slot, err);
    if (!code)
        code = parse_slot(&slot, &states, err);
    if (!code) {
        header->file.text[sizeof header->file.text - 1] = '\0';
        code = mark_file_write(header->file.text, header->slots[header->marks % 2].step, header->rank,
                               header->world_size, &states, err);
    }
    states_free(&states);
    bytes_free(&slot);
    return code == RNGCKPT_NONE ? 0 : code;
}

int mark_slots_store(int fd, int64_t offset, rngckpt_error_t *err)
{
    return store(fd, offset, &(struct slots_header){0}, err);
}

int mark_slots_retire(int fd, int64_t offset, rngckpt_error_t *err)
{
    struct slots_header header = {0};
    if (store(fd, offset, &header, err))
        return err->code;
    uint64_t marks = header.marks;
    if (marks)
        unlink(unstored_flag(header.file.text).text);
    ssize_t ignored = pwrite(fd, &marks, sizeof marks, offset + (off_t)offsetof(struct slots_header, retired));
    (void)ignored; /* it would only be stored again */
    return 0;
}

bool mark_slots_due(int fd, int64_t offset, uint64_t *size)
{
    struct slots_header header;
    *size = 0;
    if (pread(fd, &header, sizeof header, offset) != sizeof header)
        return true;
    if (header.slots[header.marks % 2].size <= MARK_SLOT_SIZE)
        *size = header.slots[header.marks % 2].size;
    return header.retired != header.marks || (header.marks && memcmp(header.magic, magic, sizeof magic) != 0);
}

static bool lock_slots(const mark_slots_t *slots, short type)
{
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = slots->offset, .l_len = MARK_REGION_SIZE};
    return fcntl(slots->fd, F_SETLK, &lock) == 0;
}

/* The record lock does not exclude the process's other threads, so one context at a time names its process here. */
static _Atomic pid_t claimant;

/* The header names its writer for another copy of the library in the same process. */
static bool claim(const mark_slots_t *slots)
{
    struct slots_header header;
    if (atomic_exchange(&claimant, getpid()) == getpid())
        return false;
    if (pread(slots->fd, &header, sizeof header, slots->offset) == sizeof header && header.writer != getpid() &&
        lock_slots(slots, F_WRLCK))
        return true;
    claimant = 0;
    return false;
}

/* The variable outlives the descriptor when a launcher closes descriptors, so check what the number stands for. */
static bool claim_inherited(mark_slots_t *slots)
{
    char text[32];
    char link[64];
    char target[64] = "";
    char *rest = NULL;
    uint32_t fd = 0;
    uint32_t index = 0;
    struct stat status;
    const char *value = env_text(MARK_VARIABLE);
    if (!value || !text_format(text, sizeof text, "%s", value) || !text_to_u32(strtok_r(text, ":", &rest), &fd) ||
        !text_to_u32(rest, &index))
        return false;
    text_format(link, sizeof link, "/proc/self/fd/%u", fd);
    slots->fd = (int)fd;
    slots->offset = index * MARK_REGION_SIZE;
    return readlink(link, target, sizeof target - 1) > 0 && text_starts_with(target, "/memfd:" MARK_MEMORY_NAME) &&
           fstat(slots->fd, &status) == 0 && status.st_size >= slots->offset + MARK_REGION_SIZE && claim(slots);
}

/* The limit on file sizes holds for a file in memory too, and the kernel enforces it with SIGXFSZ. */
static int make_own(mark_slots_t *slots, rngckpt_error_t *err)
{
    struct rlimit limit;
    *slots = (mark_slots_t){.fd = -1, .own = true};
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < (rlim_t)MARK_REGION_SIZE)
        return error_set(err, RNGCKPT_ERR_LIMIT,
                         "marks need a sparse file of %d KiB in memory, but `ulimit -f` allows %d KiB; raise it",
                         (int)(MARK_REGION_SIZE >> 10), (int)(limit.rlim_cur >> 10));
    slots->fd = memfd_create("rng-ckpt-own-marks", MFD_CLOEXEC);
    if (slots->fd < 0 || ftruncate(slots->fd, MARK_REGION_SIZE) != 0)
        return error_errno(err, "cannot make memory for marks");
    return 0;
}

static void empty(const mark_slots_t *slots)
{
    fallocate(slots->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slots->offset, MARK_REGION_SIZE);
}

static int map(mark_slots_t *slots, rngckpt_error_t *err)
{
    void *memory = mmap(NULL, MARK_REGION_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, slots->fd, slots->offset);
    if (memory == MAP_FAILED)
        return error_errno(err, "cannot map memory for marks");
    slots->header = memory;
    memory = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return error_errno(err, "cannot map memory for marks");
    madvise(memory, 1, MADV_WIPEONFORK);
    slots->unforked = memory;
    *slots->unforked = 1;
    return 0;
}

int mark_slots_attach(mark_slots_t *slots, const char *file, uint32_t rank, uint32_t world_size, rngckpt_error_t *err)
{
    int code = claim_inherited(slots) ? mark_slots_retire(slots->fd, slots->offset, err) : make_own(slots, err);
    if (code || map(slots, err)) {
        mark_slots_detach(slots, false);
        return err->code;
    }
    empty(slots);
    slots->lost = unlink(unstored_flag(file).text) == 0;
    struct slots_header *header = slots->header;
    memcpy(header->magic, magic, sizeof magic);
    header->rank = rank;
    header->world_size = world_size;
    header->writer = getpid();
    text_format(header->file.text, sizeof header->file.text, "%s", file);
    return 0;
}

void mark_slots_detach(mark_slots_t *slots, bool stored)
{
    bool forked = slots->unforked && !*slots->unforked;
    if (slots->unforked && !forked)
        slots->header->writer = 0;
    if (stored && slots->header && !slots->own)
        unlink(unstored_flag(slots->header->file.text).text);
    if (stored)
        empty(slots);
    if (slots->header)
        munmap(slots->header, MARK_REGION_SIZE);
    if (slots->unforked)
        munmap((void *)slots->unforked, 1);
    if (slots->own && slots->fd >= 0)
        close(slots->fd);
    if (!slots->own && !forked) {
        lock_slots(slots, F_UNLCK);
        claimant = 0;
    }
    *slots = (mark_slots_t){0};
}
