#include "relay/witness.h"

#include "base/deadline.h"
#include "base/process.h"

#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#define NANOSECONDS_FOR_SENDER 100000000L

enum {
    SECONDS_FOR_ANSWER = 2
};

typedef struct {
    int number;
    int wait;
} question_t;

__attribute__((noreturn)) static void answer_questions(int fd)
{
    question_t question;
    dup2(fd, 0);
    process_close_from(1);
    while (read(0, &question, sizeof question) == sizeof question) {
        sigset_t one;
        sigemptyset(&one);
        sigaddset(&one, question.number);
        int had = sigtimedwait(&one, NULL, &(struct timespec){.tv_nsec = question.wait ? NANOSECONDS_FOR_SENDER : 0});
        if (write(0, &had, sizeof had) < 0)
            break;
    }
    _exit(0);
}

int witness_start(bool apart)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return -1;
    pid_t pid = fork();
    if (pid == 0)
        answer_questions(ends[1]);
    if (pid > 0 && apart)
        setpgid(pid, pid);
    close(ends[1]);
    return ends[0];
}

bool witness_has_had(int witness, int number, bool wait)
{
    question_t question = {number, wait};
    deadline_t deadline = deadline_in(SECONDS_FOR_ANSWER);
    int had = 0;
    while (recv(witness, &had, sizeof had, MSG_DONTWAIT) > 0) /* answers that came too late */
        continue;
    return send(witness, &question, sizeof question, MSG_DONTWAIT | MSG_NOSIGNAL) > 0 &&
           deadline_poll(&deadline, &(struct pollfd){.fd = witness, .events = POLLIN}, 1) > 0 &&
           recv(witness, &had, sizeof had, MSG_DONTWAIT) > 0 && had == number;
}
