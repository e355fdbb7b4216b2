/* Journals, in their true order, a daemon's writes, syncs and removals in its store and state, and its acknowledgements. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static void record(char kind, const char *path, long offset, const void *bytes, size_t size) {
    const char *place = strstr(path, "n1/");
    if (!place || !(strstr(place, "/log") || strstr(place, "/replicas") || strstr(place, "/state"))) return;
    char head[512];
    struct iovec parts[] = {{head, 0}, {(void *)bytes, size}};
    parts[0].iov_len = snprintf(head, sizeof head, "%c %s %ld %zu\n", kind, place + 3, offset, size);
    int journal = open("journal", O_WRONLY | O_APPEND | O_CREAT, 0600);
    writev(journal, parts, 2);
    close(journal);
}

static void record_file(char kind, int file, long offset, const void *bytes, size_t size) {
    char link[32], path[256] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0) record(kind, path, offset, bytes, size);
}

#define IN_TURN(call, note)           \
    pthread_mutex_lock(&turn);        \
    long result = call;               \
    if (result >= 0) note;            \
    pthread_mutex_unlock(&turn);      \
    return result;

ssize_t pwrite64(int file, const void *bytes, size_t size, off64_t offset) {
    IN_TURN(syscall(SYS_pwrite64, file, bytes, size, offset), record_file('W', file, offset, bytes, result))
}

int fsync(int file) { IN_TURN(syscall(SYS_fsync, file), record_file('S', file, 0, "", 0)) }

int fdatasync(int file) { IN_TURN(syscall(SYS_fdatasync, file), record_file('S', file, 0, "", 0)) }

int unlink(const char *path) { IN_TURN(syscall(SYS_unlinkat, AT_FDCWD, path, 0), record('U', path, 0, "", 0)) }

ssize_t send(int socket, const void *bytes, size_t size, int flags) {
    if (!memmem(bytes, size, "\"done\":true", 11)) return syscall(SYS_sendto, socket, bytes, size, flags, NULL, 0);
    IN_TURN(syscall(SYS_sendto, socket, bytes, size, flags, NULL, 0), record('A', "n1/log", 0, "", 0))
}
