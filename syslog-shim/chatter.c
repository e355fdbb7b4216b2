/* A program that logs, for the tests. Built with and without _FORTIFY_SOURCE, it calls all four functions.
 * usage: chatter socket|stderr MESSAGES THREADS [LETTERS] */

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <syslog.h>

static int messages;
static char *letters;

static void by_list(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsyslog(LOG_INFO, format, arguments);
    va_end(arguments);
}

static void *chatter(void *thread)
{
    for (int number = 0; number < messages; number++) {
        syslog(LOG_DEBUG, "masked");
        errno = ENOENT;
        if (number % 2)
            by_list("message %d of thread %ld: %m%s", number, (long)thread, letters);
        else
            syslog(LOG_INFO, "message %d of thread %ld: %m%s", number, (long)thread, letters);
    }
    return NULL;
}

int main(int count, char **arguments)
{
    pthread_t threads[64];
    long wanted = count < 4 ? 0 : atol(arguments[3]);
    size_t size = count < 5 ? 0 : (size_t)atol(arguments[4]);
    if (wanted < 1 || wanted > 64 || !(letters = calloc(size + 1, 1)))
        return 2;
    memset(letters, 'x', size);
    if (size > 2)
        memcpy(letters, "\n\t", 2);
    messages = atoi(arguments[2]);
    int is_apart = strcmp(arguments[1], "stderr") == 0;
    /* With no descriptor to spare, it cannot reach this machine's own syslog daemon. */
    if (is_apart && setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}) != 0)
        return 2;
    /* Whatever a preloaded library does must leave this error in place. */
    dlopen("/nonexistent", RTLD_NOW);
    openlog("chatter", is_apart ? LOG_PERROR : LOG_PID, LOG_LOCAL3);
    setlogmask(LOG_UPTO(LOG_INFO));
    if (!dlerror())
        return 3;
    for (long thread = 0; thread < wanted; thread++)
        if (pthread_create(&threads[thread], NULL, chatter, (void *)thread) != 0)
            return 2;
    for (long thread = 0; thread < wanted; thread++)
        pthread_join(threads[thread], NULL);
    return 0;
}
