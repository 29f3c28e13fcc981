#include "doctor.h"

#include <stdarg.h>
#include <stdio.h>

void report_add(report_t *report, const char *check, verdict_t verdict, const char *fix, const char *format, ...)
{
    static const char *const words[] = {"ok", "warn", "fail"};
    char text[2 * PATH_MAX];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    report->failed |= verdict == VERDICT_FAIL;
    if (report->findings) {
        json_array_append_new(report->findings,
                              json_pack("{ss ss so so}", "check", check, "status", words[verdict], "text",
                                        jsonx_lossy(text), "fix", fix ? jsonx_lossy(fix) : json_null()));
        return;
    }
    print_line("%-5s %-10s %s", words[verdict], check, text);
    if (fix)
        print_line("%-5s %-10s fix: %s", "", "", fix);
    (void)fflush(stdout);
}
