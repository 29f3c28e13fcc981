/* The helper's command line. An empty argument means no. */
#ifndef RNGCKPT_PLUGIN_HELPER_ARGUMENTS_H
#define RNGCKPT_PLUGIN_HELPER_ARGUMENTS_H

#define HELPER_SCRIPT_STEP "script"

enum {
    HELPER_STEP = 1, /* the step's id, or HELPER_SCRIPT_STEP */
    HELPER_MARKS,    /* the index of the task's part of the mark memory, which is standard input */
    HELPER_FAILED,   /* it is the first task of this node to fail */
    HELPER_FIRST,    /* it is task 0 of the step */
    HELPER_ARGUMENTS
};

#endif
