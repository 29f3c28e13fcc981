#include "base/stop_signals.h"

#include "base/text.h"

#include <signal.h>
#include <string.h>

int stop_signals_parse(const char *list, uint64_t *signals, rngckpt_error_t *err)
{
    static const struct {
        const char *name;
        int number;
    } known[] = {{"USR1", SIGUSR1}, {"USR2", SIGUSR2}, {"TERM", SIGTERM}, {"INT", SIGINT},
                 {"HUP", SIGHUP},   {"URG", SIGURG},   {"XCPU", SIGXCPU}};
    for (const char *at = list ? list : "USR1"; *at; at += *at == ',') {
        at += text_starts_with(at, "SIG") ? 3 : 0;
        size_t size = strcspn(at, ",");
        size_t i = 0;
        while (strlen(known[i].name) != size || !text_starts_with(at, known[i].name))
            if (++i == sizeof known / sizeof *known)
                return error_set(err, RNGCKPT_ERR_USAGE,
                                 "RNGCKPT_SIGNAL is \"%s\"; list some of USR1, USR2, TERM, INT, HUP, URG and XCPU",
                                 list);
        *signals |= signal_bit(known[i].number);
        at += size;
    }
    return 0;
}
