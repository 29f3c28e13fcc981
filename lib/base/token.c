#include "base/token.h"

#include "base/text.h"

#include <string.h>
#include <sys/random.h>

int token_draw(token_t *token, rngckpt_error_t *err)
{
    uint64_t random = 0;
    if (getrandom(&random, sizeof random, 0) != sizeof random)
        return error_errno(err, "cannot get random bytes from the system");
    text_format(token->text, sizeof token->text, "%016llx", (unsigned long long)random);
    return 0;
}

bool token_starts(const char *text)
{
    return strspn(text, "0123456789abcdef") == TOKEN_DIGITS;
}
