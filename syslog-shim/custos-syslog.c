/* Preloaded into a VM's programs, this puts each syslog() message in memory that the VM's host reads, and then lets
 * the C library deliver it as usual. docs/formats.md has the layout of that memory.
 *
 * It never waits for the host or another writer. It is C because stable Rust cannot define a function with `...`, and so that
 * nothing but libc comes into the program. */

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/utsname.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

enum {
    HEADER_BYTES = 4096,
    ALIGNMENT = 16,
    MAX_MESSAGE_BYTES = 65536,
    /* A thread may have very little stack. */
    STACK_BYTES = 1024,
    /* Another writer has got in each time that a try fails, so this bounds the wait without costing messages. */
    MAX_TRIES = 10000,
    NOT_FORTIFIED = -1,
};

static const char MAGIC[] = "custos-syslog\n\0\1";
/* The package's udev rule makes this link. */
static const char USUAL_PATH[] = "/run/custos-syslog";

struct header {
    char magic[16];
    uint64_t id;
    _Atomic uint64_t tail;
    char unused[32];
    _Atomic uint64_t head;
    _Atomic uint64_t dropped;
};

struct entry {
    _Atomic uint64_t stamp;
    uint32_t length;
    uint32_t checksum;
};

int __vsnprintf_chk(char *text, size_t size, int fortify, size_t room, const char *format, va_list arguments);
void __vsyslog_chk(int priority, int fortify, const char *format, va_list arguments);
void __syslog_chk(int priority, int fortify, const char *format, ...);

static struct header *_Atomic memory;
static _Atomic uint64_t capacity;
static _Atomic time_t last_try;
/* Messages that this process could neither hand over nor count in the memory, and the process that it is. */
static _Atomic uint64_t uncounted;
static _Atomic pid_t uncounted_by;
/* A copy, since another thread may free the program's own. Its last byte stays zero. */
static char identity[256];
static _Atomic int usual_facility = LOG_USER;
static _Atomic int wanted_levels = 0xff;
static struct utsname host;

/* The C library's own. */
static struct {
    __typeof__(vsyslog) *_Atomic vsyslog;
    __typeof__(__vsyslog_chk) *_Atomic vsyslog_chk;
    __typeof__(openlog) *_Atomic openlog;
    __typeof__(closelog) *_Atomic closelog;
    __typeof__(setlogmask) *_Atomic setlogmask;
} next;

/* Normally at the start: dlsym() takes a lock, and frees the text of dlerror(), which may be what is being logged. */
static void find_next(void)
{
    if (next.setlogmask)
        return;
    next.vsyslog = dlsym(RTLD_NEXT, "vsyslog");
    next.vsyslog_chk = dlsym(RTLD_NEXT, "__vsyslog_chk");
    next.openlog = dlsym(RTLD_NEXT, "openlog");
    next.closelog = dlsym(RTLD_NEXT, "closelog");
    next.setlogmask = dlsym(RTLD_NEXT, "setlogmask");
}

static void map_memory(void)
{
    const char *chosen = secure_getenv("CUSTOS_SYSLOG_MEMORY");
    int file = open(chosen ? chosen : USUAL_PATH, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    struct stat about;
    if (file >= 0 && fstat(file, &about) == 0 && about.st_size >= 1 << 20 && about.st_size % HEADER_BYTES == 0) {
        struct header *none = NULL;
        struct header *mapped = mmap(NULL, (size_t)about.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED) {
            uint64_t unknown = 0, size = (uint64_t)about.st_size - HEADER_BYTES;
            bool fits = atomic_compare_exchange_strong(&capacity, &unknown, size) || unknown == size;
            if (!fits || !atomic_compare_exchange_strong(&memory, &none, mapped))
                munmap(mapped, (size_t)about.st_size);
        }
    }
    if (file >= 0)
        close(file);
}

/* At the start, since a program may soon give up its rights or enter a sandbox. */
__attribute__((constructor)) static void begin(void)
{
    int saved_errno = errno;
    find_next();
    uname(&host);
    map_memory();
    errno = saved_errno;
}

/* NULL until the host's node has made the memory ready. */
static struct header *ready_memory(time_t now)
{
    /* The device may have appeared since the start. The C library's own syslog() opens and maps files too. */
    if (!memory && atomic_exchange(&last_try, now) != now)
        map_memory();
    struct header *header = memory;
    return header && memcmp(header->magic, MAGIC, sizeof header->magic) == 0 ? header : NULL;
}

static uint32_t fnv1a(const char *bytes, size_t length)
{
    uint32_t hash = 0x811c9dc5;
    for (size_t index = 0; index < length; index++)
        hash = (hash ^ (unsigned char)bytes[index]) * 0x01000193;
    return hash;
}

/* Whatever others have written in the header, every access stays within the mapping. */
static bool put(struct header *header, const char *message, size_t length)
{
    uint64_t size = sizeof(struct entry) + (length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, room = capacity, start;
    uint32_t checksum = fnv1a(message, length);
    for (int tries = 0;; tries++) {
        uint64_t tail = atomic_load(&header->tail);
        start = header->head;
        if (tries == MAX_TRIES || start % ALIGNMENT != 0)
            return false;
        if (start - tail > room - size) {
            /* Unless the host has just made room. */
            if (tail == atomic_load(&header->tail))
                return false;
        } else if (atomic_compare_exchange_strong(&header->head, &start, start + size)) {
            break;
        }
    }
    char *ring = (char *)header + HEADER_BYTES;
    uint64_t text_at = (start + sizeof(struct entry)) % room;
    size_t before_the_end = length < room - text_at ? length : room - text_at;
    memcpy(ring + text_at, message, before_the_end);
    memcpy(ring, message + before_the_end, length - before_the_end);
    struct entry *entry = (void *)(ring + start % room);
    entry->length = (uint32_t)length;
    entry->checksum = checksum;
    entry->stamp = (start / ALIGNMENT + 1) << 8;
    return true;
}

/* A child must not report its parent's count as well. */
static uint64_t take_uncounted(void)
{
    uint64_t count = uncounted ? atomic_exchange(&uncounted, 0) : 0;
    return count && uncounted_by == getpid() ? count : 0;
}

static void count_missed(struct header *header, uint64_t count)
{
    count += take_uncounted();
    if (header) {
        header->dropped += count;
    } else {
        uncounted_by = getpid();
        uncounted += count;
    }
}

/* Gives the length, which is well below STACK_BYTES. */
static size_t write_prefix(char *text, int priority, const struct timespec *now)
{
    struct tm utc = {0};
    gmtime_r(&now->tv_sec, &utc);
    int length = snprintf(text, STACK_BYTES, "<%d>%04d-%02d-%02dT%02d:%02d:%02d.%06ldZ %s %.255s[%d]: ",
                          (priority & LOG_FACMASK) ? priority : priority | usual_facility, utc.tm_year + 1900,
                          utc.tm_mon + 1, utc.tm_mday, utc.tm_hour, utc.tm_min, utc.tm_sec, now->tv_nsec / 1000,
                          host.nodename[0] ? host.nodename : "-", identity[0] ? identity : program_invocation_short_name,
                          (int)getpid());
    return length > 0 ? (size_t)length : 0;
}

static int write_text(char *text, size_t size, int fortify, int program_errno, const char *format, va_list arguments)
{
    va_list copy;
    va_copy(copy, arguments);
    /* For %m. */
    errno = program_errno;
    int length = __vsnprintf_chk(text, size, fortify == NOT_FORTIFIED ? 0 : fortify, size, format, copy);
    va_end(copy);
    return length;
}

static void hand_over(int priority, int fortify, int program_errno, const char *format, va_list arguments)
{
    struct timespec now = {0};
    clock_gettime(CLOCK_REALTIME, &now);
    struct header *header = ready_memory(now.tv_sec);
    if (!header) {
        count_missed(NULL, 1);
        return;
    }
    char on_stack[STACK_BYTES], *on_heap = NULL;
    size_t prefix = write_prefix(on_stack, priority, &now);
    int length = write_text(on_stack + prefix, STACK_BYTES - prefix, fortify, program_errno, format, arguments);
    size_t whole = prefix + (size_t)length, kept = whole < MAX_MESSAGE_BYTES ? whole : MAX_MESSAGE_BYTES;
    if (length >= 0 && whole >= STACK_BYTES && (on_heap = malloc(kept + 1))) {
        memcpy(on_heap, on_stack, prefix);
        length = write_text(on_heap + prefix, kept + 1 - prefix, fortify, program_errno, format, arguments);
    }
    const char *message = on_heap ? on_heap : on_stack;
    /* Like a syslog daemon, it stops at a zero byte. */
    bool is_whole = length >= 0 && put(header, message, strlen(message)) && whole == kept;
    if (!is_whole || (whole >= STACK_BYTES && !on_heap))
        count_missed(header, 1);
    else if (uncounted)
        count_missed(header, 0);
    free(on_heap);
}

void __vsyslog_chk(int priority, int fortify, const char *format, va_list arguments)
{
    int program_errno = errno, cancellation;
    if (LOG_MASK(LOG_PRI(priority)) & wanted_levels) {
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
        hand_over(priority & (LOG_PRIMASK | LOG_FACMASK), fortify, program_errno, format, arguments);
        pthread_setcancelstate(cancellation, NULL);
    }
    find_next();
    errno = program_errno;
    if (fortify == NOT_FORTIFIED)
        next.vsyslog(priority, format, arguments);
    else
        next.vsyslog_chk(priority, fortify, format, arguments);
}

void __syslog_chk(int priority, int fortify, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    __vsyslog_chk(priority, fortify, format, arguments);
    va_end(arguments);
}

void vsyslog(int priority, const char *format, va_list arguments)
{
    __vsyslog_chk(priority, NOT_FORTIFIED, format, arguments);
}

void syslog(int priority, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    __vsyslog_chk(priority, NOT_FORTIFIED, format, arguments);
    va_end(arguments);
}

void openlog(const char *name, int options, int facility)
{
    if (name)
        strncpy(identity, name, sizeof identity - 1);
    if ((facility & ~LOG_FACMASK) == 0 && facility != 0)
        usual_facility = facility;
    find_next();
    next.openlog(name, options, facility);
}

void closelog(void)
{
    identity[0] = 0;
    find_next();
    next.closelog();
}

int setlogmask(int mask)
{
    if (mask != 0)
        wanted_levels = mask;
    find_next();
    return next.setlogmask(mask);
}

/* Not by way of syslog(), whose lock a program that exits from a signal handler may hold. */
static void tell_usual_log(uint64_t count)
{
    char text[400];
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = _PATH_LOG};
    int length = snprintf(text, sizeof text, "<%d>custos-syslog: messages of %.255s that did not reach the VM's host: %llu",
                          LOG_USER | LOG_WARNING, program_invocation_short_name, (unsigned long long)count);
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (sender < 0)
        return;
    if (length > 0 && connect(sender, (const struct sockaddr *)&address, sizeof address) == 0)
        send(sender, text, (size_t)length, MSG_NOSIGNAL);
    close(sender);
}

__attribute__((destructor)) static void report_uncounted(void)
{
    uint64_t count = take_uncounted();
    struct header *header = count ? ready_memory(last_try) : NULL;
    if (header)
        header->dropped += count;
    else if (count)
        tell_usual_log(count);
}
