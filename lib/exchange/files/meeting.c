#include "exchange/files/meeting.h"

#include "base/deadline.h"
#include "base/token.h"
#include "exchange/round.h"
#include "store/file.h"

#include <string.h>
#include <unistd.h>

static int use_token(mailbox_t *mailbox, const char *card, const token_t *token, rngckpt_error_t *err)
{
    path_t prefix;
    mailbox_close(mailbox, true);
    return path_format(&prefix, err, "%s.%s", card, token->text) ? err->code
                                                                 : mailbox_create(mailbox, prefix.text, err);
}

static int host(mailbox_t *mailbox, const char *card, rngckpt_error_t *err)
{
    token_t token;
    if (token_draw(&token, err) || use_token(mailbox, card, &token, err) || file_touch(card, err) ||
        file_overwrite(card, &(rngckpt_buffer_t){&token, sizeof token}, 1, err))
        return err->code;
    return mailbox_admit(mailbox, err);
}

/* Leaves `token` alone while the card is blank, or is being removed. */
static int read_card(const char *card, token_t *token, rngckpt_error_t *err)
{
    file_t file;
    token_t read;
    rngckpt_error_t ignored;
    if (file_touch(card, err))
        return err->code;
    if (!file_open(&file, card, &ignored) && !file_read_at(&file, 0, &read, sizeof read, &ignored) &&
        !read.text[TOKEN_DIGITS] && token_starts(read.text))
        *token = read;
    file_close(&file);
    return 0;
}

/* The card may still be that of a program that was killed, so it is read again until rank 0 answers. */
static int visit(mailbox_t *mailbox, const char *card, rngckpt_error_t *err)
{
    token_t tried = {""};
    token_t token = {""};
    deadline_t deadline = deadline_in(mailbox->timeout);
    for (long pause = 0; deadline_slice(&deadline); mailbox_pause(&pause)) {
        if (read_card(card, &token, err))
            return err->code;
        if (strcmp(token.text, tried.text) != 0 &&
            (use_token(mailbox, card, &token, err) || mailbox_knock(mailbox, err)))
            return err->code;
        tried = token;
        int code = token.text[0] ? mailbox_answered(mailbox, err) : RNGCKPT_NONE;
        if (code != RNGCKPT_NONE)
            return code;
    }
    return round_timed_out(0, mailbox->timeout, err);
}

int meeting_hold(mailbox_t *mailbox, const char *card, rngckpt_error_t *err)
{
    if (file_make_parent(card, err) || (mailbox->rank ? visit(mailbox, card, err) : host(mailbox, card, err)))
        return err->code;
    error_clear(err);
    return 0;
}

void meeting_end(const mailbox_t *mailbox, const char *card)
{
    if (mailbox->rank == 0)
        unlink(card);
}
