#include "settings/schedule.h"

#include "base/text.h"

#include <math.h>
#include <string.h>

#define SHORTEST_SECONDS 60.0
#define SHARE_OF_TIME 0.01
#define FREE_SECONDS 5.0
#define STEPS "steps"

int schedule_parse(const char *text, rngckpt_every_t *every, rngckpt_error_t *err)
{
    char digits[16];
    *every = (rngckpt_every_t){.seconds = text ? 0 : SHORTEST_SECONDS, .tuned = !text};
    if (!text || (text[0] == '0' && !text[strspn(text, "0.")]) || text_to_seconds(text, &every->seconds))
        return 0;
    every->seconds = 0;
    if (text_ends_with(text, STEPS) &&
        text_format(digits, sizeof digits, "%.*s", (int)(strlen(text) - strlen(STEPS)), text) &&
        text_to_u32(digits, &every->steps))
        return 0;
    return error_set(err, RNGCKPT_ERR_USAGE,
                     "RNGCKPT_EVERY is \"%s\"; give a number of seconds, steps as in 100steps, or 0 for never", text);
}

double rngckpt_save_interval(const rngckpt_every_t *every, double stall)
{
    if (!every || !(every->seconds > 0))
        return INFINITY;
    return every->tuned && stall / SHARE_OF_TIME > every->seconds ? stall / SHARE_OF_TIME : every->seconds;
}

int rngckpt_can_afford(double stalls, double elapsed)
{
    return stalls <= FREE_SECONDS + SHARE_OF_TIME * elapsed;
}
