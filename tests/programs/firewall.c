/* Preloaded, it makes the program's listening sockets unreachable. With FIREWALL=refuse connecting fails at once; with
 * FIREWALL=drop nothing ever answers. A PMIx client listens on nothing, so only the direct exchange is hit. */
#include <linux/filter.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int listen(int fd, int n)
{
    const char *manner = getenv("FIREWALL");
    struct sock_filter drop_all = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog filter = {1, &drop_all};
    if (!manner || strcmp(manner, "drop") != 0)
        return 0;
    if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) != 0)
        abort();
    return (int)syscall(SYS_listen, fd, n);
}
