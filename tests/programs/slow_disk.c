/* For LD_PRELOAD: a file system on which each fsync takes half a second. */
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd)
{
    usleep(500000);
    return (int)syscall(SYS_fsync, fd);
}
