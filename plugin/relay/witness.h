/* A signal does not say whether it was sent to one process or to all of a task, and both happen: the first under
 * proctrack/cgroup, the second under other trackers and for `scancel --full`. The witness is an idle child of the relay
 * in the task's process group. A signal that has reached it has reached the program too, and is not sent again. */
#ifndef RNGCKPT_PLUGIN_RELAY_WITNESS_H
#define RNGCKPT_PLUGIN_RELAY_WITNESS_H

#include <stdbool.h>

/* The caller has all signals blocked. Gives a descriptor, or -1. The witness ends when that is closed. With `apart`
 * it leaves the process group, and so has only the signals that are sent to each process of the task. */
int witness_start(bool apart);

/* Whether it has had this signal since it was last asked. With `wait`, the sender gets a moment to reach it. */
bool witness_has_had(int witness, int number, bool wait);

#endif
