/* A network file system may cache a name's absence, or its old file, for a minute, but it revalidates a file at each
 * open. So the files are made once and overwritten in place, and a digest tells a message that is still arriving. */
#include "exchange/files/mailbox.h"

#include "base/deadline.h"
#include "exchange/parts.h"
#include "exchange/round.h"
#include "manifest/digest.h"
#include "store/file.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    uint64_t round;
    uint64_t size;
    digest_t digest;
} envelope_t;

static const char *const directions[] = {"up", "down"};

enum {
    UP,
    DOWN
};

static int name(const mailbox_t *mailbox, uint32_t rank, int direction, path_t *path, rngckpt_error_t *err)
{
    return path_format(path, err, "%s.%u.%s", mailbox->prefix.text, rank, directions[direction]);
}

static int post(const mailbox_t *mailbox, uint32_t rank, int direction, rngckpt_buffer_t message, rngckpt_error_t *err)
{
    path_t path;
    envelope_t envelope = {mailbox->round, message.size, digest_of(message.data, message.size)};
    if (name(mailbox, rank, direction, &path, err))
        return err->code;
    return file_overwrite(path.text, (rngckpt_buffer_t[]){{&envelope, sizeof envelope}, message}, 2, err);
}

/* Appends the message to the buffer. Returns RNGCKPT_NONE if it is not all there yet. */
static int look(mailbox_t *mailbox, const char *path, rngckpt_error_t *err)
{
    file_t file;
    envelope_t envelope;
    size_t before = mailbox->buffer.size;
    int code = file_open(&file, path, err);
    if (code == RNGCKPT_NONE && mailbox->round > 1)
        return error_set(err, RNGCKPT_ERR_EXCHANGE, "a rank has ended: %s is gone", path);
    if (code)
        return code;
    code = RNGCKPT_NONE;
    if (!file_read_at(&file, 0, &envelope, sizeof envelope, err) && envelope.round == mailbox->round &&
        envelope.size < file.size) {
        char *data = bytes_extend(&mailbox->buffer, envelope.size);
        if (!data)
            code = error_memory(err);
        else if (!file_read_at(&file, sizeof envelope, data, envelope.size, err) &&
                 memcmp(digest_of(data, envelope.size).bytes, envelope.digest.bytes, sizeof(digest_t)) == 0)
            code = 0;
    }
    file_close(&file);
    if (code)
        bytes_cut(&mailbox->buffer, before);
    return code;
}

void mailbox_pause(long *nanoseconds)
{
    *nanoseconds += *nanoseconds == 0 ? 200000 : *nanoseconds < 50000000 ? *nanoseconds / 2 : 0;
    nanosleep(&(struct timespec){.tv_nsec = *nanoseconds}, NULL);
}

static int await(mailbox_t *mailbox, uint32_t rank, int direction, deadline_t *deadline, rngckpt_error_t *err)
{
    path_t path;
    if (mailbox->buffer.failed)
        return error_memory(err);
    if (name(mailbox, rank, direction, &path, err))
        return err->code;
    for (long pause = 0; deadline_slice(deadline); mailbox_pause(&pause)) {
        int code = look(mailbox, path.text, err);
        if (code == 0)
            error_clear(err); /* of the looks that came too early */
        if (code != RNGCKPT_NONE)
            return code;
    }
    return round_timed_out(direction == UP ? rank : 0, mailbox->timeout, err);
}

static int gather(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *err)
{
    mailbox_t *mailbox = arg;
    deadline_t deadline = deadline_in(mailbox->timeout);
    mailbox->round++;
    if (!all)
        return post(mailbox, mailbox->rank, UP, *mine, err);
    bytes_cut(&mailbox->buffer, 0);
    parts_add(&mailbox->buffer, *mine);
    for (uint32_t rank = 1; rank < mailbox->world_size; rank++) {
        size_t begun = parts_begin(&mailbox->buffer);
        if (await(mailbox, rank, UP, &deadline, err))
            return err->code;
        parts_end(&mailbox->buffer, begun);
    }
    rngckpt_buffer_t rest = bytes_view(&mailbox->buffer);
    parts_take(&rest, mailbox->world_size, all);
    return 0;
}

static int scatter(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *err)
{
    mailbox_t *mailbox = arg;
    deadline_t deadline = deadline_in(mailbox->timeout);
    bytes_cut(&mailbox->buffer, 0);
    for (uint32_t rank = 1; all && rank < mailbox->world_size; rank++)
        if (post(mailbox, rank, DOWN, all[rank], err))
            return err->code;
    if (!all && await(mailbox, mailbox->rank, DOWN, &deadline, err))
        return err->code;
    *mine = all ? all[0] : bytes_view(&mailbox->buffer);
    return 0;
}

rngckpt_exchange_t mailbox_exchange(mailbox_t *mailbox)
{
    return (rngckpt_exchange_t){sizeof(rngckpt_exchange_t), "files", mailbox, mailbox->rank,
                                mailbox->world_size,        gather,  scatter};
}

int mailbox_create(mailbox_t *mailbox, const char *prefix, rngckpt_error_t *err)
{
    path_t path;
    if (path_format(&mailbox->prefix, err, "%s", prefix) || file_make_parent(prefix, err))
        return err->code;
    for (int direction = UP; mailbox->rank && direction <= DOWN; direction++)
        if (name(mailbox, mailbox->rank, direction, &path, err) || file_touch(path.text, err))
            return err->code;
    return 0;
}

/* An answer to a program that was killed may still lie there. */
int mailbox_knock(mailbox_t *mailbox, rngckpt_error_t *err)
{
    path_t path;
    mailbox->round = 1;
    if (name(mailbox, mailbox->rank, DOWN, &path, err) ||
        file_overwrite(path.text, &(rngckpt_buffer_t){&(envelope_t){0}, sizeof(envelope_t)}, 1, err))
        return err->code;
    return post(mailbox, mailbox->rank, UP, (rngckpt_buffer_t){"", 0}, err);
}

int mailbox_answered(mailbox_t *mailbox, rngckpt_error_t *err)
{
    path_t path;
    return name(mailbox, mailbox->rank, DOWN, &path, err) ? err->code : look(mailbox, path.text, err);
}

int mailbox_admit(mailbox_t *mailbox, rngckpt_error_t *err)
{
    path_t path;
    deadline_t deadline = deadline_in(mailbox->timeout);
    mailbox->round = 1;
    for (uint32_t rank = 1; rank < mailbox->world_size; rank++) {
        if (name(mailbox, rank, UP, &path, err) || file_touch(path.text, err))
            return err->code;
        if (await(mailbox, rank, UP, &deadline, err)) {
            unlink(path.text);
            return err->code;
        }
    }
    for (uint32_t rank = 1; rank < mailbox->world_size; rank++)
        if (post(mailbox, rank, DOWN, (rngckpt_buffer_t){"", 0}, err))
            return err->code;
    return 0;
}

int mailbox_check(const mailbox_t *mailbox, rngckpt_error_t *err)
{
    path_t path;
    for (uint32_t rank = 1; rank < mailbox->world_size; rank++)
        if (name(mailbox, rank, DOWN, &path, err) || access(path.text, W_OK) != 0)
            return error_set(err, RNGCKPT_ERR_IO, "rank 0 does not share the job's directory with rank %u", rank);
    return 0;
}

void mailbox_close(mailbox_t *mailbox, bool remove_files)
{
    path_t path;
    rngckpt_error_t ignored;
    for (int direction = UP; remove_files && mailbox->prefix.text[0] && direction <= DOWN; direction++)
        if (name(mailbox, mailbox->rank, direction, &path, &ignored) == 0)
            unlink(path.text);
    mailbox->prefix.text[0] = '\0';
    bytes_free(&mailbox->buffer);
}
