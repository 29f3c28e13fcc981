/* Once bash has an EXIT trap it catches every signal that would end it, only to run that trap and die. From outside
 * this looks like a trap for the signal. Only bash's own table of traps, which it exports, tells them apart. */
#ifndef RNGCKPT_PLUGIN_RELAY_BASH_H
#define RNGCKPT_PLUGIN_RELAY_BASH_H

#include <stdbool.h>
#include <sys/types.h>

/* True only if the process is a bash whose memory can be read, and it has no trap for this signal. */
bool bash_lacks_trap(pid_t pid, int number);

#endif
