/* Preloaded, it makes the program's listening sockets unreachable. With FIREWALL=refuse connecting fails at once; with
 * FIREWALL=drop nothing ever answers. A PMIx client listens on nothing, so only the direct exchange is hit. */
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int listen(int fd, int n)
{
    const char *manner = getenv("FIREWALL");
    const int least_ttl = 255; /* no packet has it; unlike a socket filter, this takes no privilege */
    if (!manner || strcmp(manner, "drop") != 0)
        return 0;
    if (setsockopt(fd, IPPROTO_IP, IP_MINTTL, &least_ttl, sizeof least_ttl) != 0)
        abort();
    return (int)syscall(SYS_listen, fd, n);
}
