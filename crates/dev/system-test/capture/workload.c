/* Programs whose calls the capture test knows. It is linked statically, so that it makes no others.
 * usage: workload usual | hidden | log FILE | flood CLOSES SWITCHES | count NUMBER | gain MEMORY RUN */

#define _GNU_SOURCE

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

/* No descriptor is this high, so closing one does nothing but make a numbered event. */
enum { USER = 2000, FIRST_NUMBER = 0x1000000, RACES = 300, SIGNAL_AT = 2048 };

#define MUST(call) must((long)(call), #call)

static int must(long result, const char *call)
{
    if (result < 0) {
        perror(call);
        exit(1);
    }
    return (int)result;
}

static void become_user(void)
{
    MUST(syscall(SYS_setresgid, USER, USER, USER));
    MUST(syscall(SYS_setresuid, USER, USER, USER));
}

static struct sockaddr_in loopback(int host, int port)
{
    return (struct sockaddr_in){AF_INET, htons((uint16_t)port), {htonl(0x7f000000u + (uint32_t)host)}, {0}};
}

static void use_files(void)
{
    char bytes[8] = "1234567";
    struct iovec pieces[] = {{bytes, 2}, {bytes + 2, 2}};
    int file = MUST(syscall(SYS_open, "made", O_RDWR | O_CREAT, 0600)), other = MUST(syscall(SYS_creat, "with space", 0600));
    MUST(write(file, bytes, 8));
    MUST(writev(file, pieces, 2));
    MUST(lseek(file, 0, SEEK_SET));
    MUST(read(file, bytes, 2));
    MUST(readv(file, pieces, 2));
    MUST(sendfile(other, file, NULL, 2));
    MUST(mprotect(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0), 4096, PROT_NONE));
    MUST(close(dup(file)));
    MUST(dup2(file, 50));
    MUST(dup3(file, 51, 0));
    MUST(ftruncate(file, 9));
    MUST(fchmod(file, 0640));
    MUST(truncate("made", 10));
    MUST(syscall(SYS_chmod, "made", 0644));
    MUST(syscall(SYS_link, "made", "linked"));
    MUST(syscall(SYS_rename, "linked", "with space"));
    MUST(syscall(SYS_symlink, "made", "pointer"));
    MUST(syscall(SYS_mknod, "fifo", S_IFIFO | 0600, 0));
    MUST(mknodat(AT_FDCWD, "fifo2", S_IFIFO | 0600, 0));
    MUST(syscall(SYS_unlink, "fifo"));
    MUST(unlinkat(AT_FDCWD, "fifo2", 0));
    MUST(-openat(AT_FDCWD, "absent", O_RDONLY));
    MUST(-openat(AT_FDCWD, "/etc/shadow", O_RDONLY));
    int ends[2];
    MUST(syscall(SYS_pipe, ends));
    MUST(pipe2(ends, 0));
    MUST(splice(file, &(off64_t){0}, ends[1], NULL, 2, 0));
}

static void use_sockets(void)
{
    struct sockaddr_in stream = loopback(1, 4001), datagram = loopback(2, 4002), peer;
    int listener = socket(AF_INET, SOCK_STREAM, 0), receiver = socket(AF_INET, SOCK_DGRAM, 0), pair[2];
    MUST(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    MUST(bind(listener, (struct sockaddr *)&stream, sizeof stream));
    MUST(listen(listener, 2));
    for (int call = 0; call < 2; call++) {
        MUST(connect(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&stream, sizeof stream));
        MUST(syscall(call ? SYS_accept : SYS_accept4, listener, &peer, &(socklen_t){sizeof peer}, 0));
    }
    char byte = 0;
    struct msghdr message = {&datagram, sizeof datagram, &(struct iovec){&byte, 1}, 1, NULL, 0, 0};
    MUST(bind(receiver, (struct sockaddr *)&datagram, sizeof datagram));
    MUST(sendto(receiver, &byte, 1, 0, (struct sockaddr *)&datagram, sizeof datagram));
    MUST(sendmsg(receiver, &message, 0));
    MUST(recvfrom(receiver, &byte, 1, 0, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}));
    MUST(recvmsg(receiver, &message, 0));
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
}

static void run_child(pid_t child)
{
    if (MUST(child) == 0) {
        execl("/bin/true", "true", "two words", "", (char *)NULL);
        _exit(1);
    }
    MUST(waitpid(child, NULL, 0));
}

/* Each of the paper's 44 calls. */
static void usual(void)
{
    become_user();
    MUST(syscall(SYS_setuid, USER));
    MUST(syscall(SYS_setreuid, USER, USER));
    use_files();
    use_sockets();
    run_child(fork());
    run_child((pid_t)syscall(SYS_fork));
    pid_t child = vfork();
    if (child == 0)
        _exit(0);
    MUST(waitpid(child, NULL, 0));
}

/* Does one operation through a ring of its own, and gives the result. */
static int through_ring(struct io_uring_sqe operation)
{
    struct io_uring_params layout = {0};
    int ring = MUST(syscall(SYS_io_uring_setup, 1, &layout));
    char *queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, (off_t)IORING_OFF_SQ_RING);
    struct io_uring_sqe *entries = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, (off_t)IORING_OFF_SQES);
    *entries = operation;
    atomic_store((_Atomic uint32_t *)(void *)(queues + layout.sq_off.tail), 1);
    MUST(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0));
    return ((const struct io_uring_cqe *)(void *)(queues + layout.cq_off.cqes))->res;
}

static volatile char raced_name[] = "race-a";
static atomic_bool is_race_over;

static void *change_name(void *unused)
{
    while (!is_race_over)
        raced_name[5] ^= 'a' ^ 'b';
    return unused;
}

/* Prints the inode of each file that it has really opened. */
static void race(void)
{
    pthread_t thread;
    MUST(-pthread_create(&thread, NULL, change_name, NULL));
    for (int left = RACES; left > 0; left--) {
        struct stat opened;
        int file = MUST(open((const char *)raced_name, O_RDONLY | O_CREAT, 0600));
        MUST(fstat(file, &opened));
        printf("%lu\n", opened.st_ino);
        close(file);
    }
    is_race_over = 1;
    pthread_join(thread, NULL);
}

/* What would get past a tracer of arguments, or of 64-bit calls. */
static void hidden(void)
{
    become_user();
    race();
    struct sockaddr_in closed = loopback(3, 4003), peers[] = {loopback(4, 53), loopback(5, 53), loopback(6, 53)};
    MUST(through_ring((struct io_uring_sqe){
        .opcode = IORING_OP_OPENAT, .fd = AT_FDCWD, .addr = (uintptr_t) "by-ring", .open_flags = O_WRONLY | O_CREAT}));
    MUST(through_ring((struct io_uring_sqe){.opcode = IORING_OP_UNLINKAT, .fd = AT_FDCWD, .addr = (uintptr_t) "by-ring"}));
    through_ring((struct io_uring_sqe){
        .opcode = IORING_OP_CONNECT, .fd = socket(AF_INET, SOCK_STREAM, 0), .addr = (uintptr_t)&closed, .off = sizeof closed});

    struct mmsghdr messages[3] = {0};
    for (int index = 0; index < 3; index++)
        messages[index].msg_hdr = (struct msghdr){.msg_name = &peers[index], .msg_namelen = sizeof *peers};
    int sender = socket(AF_INET, SOCK_DGRAM, 0);
    MUST(sendmmsg(sender, messages, 3, 0));
    MUST(sendmmsg(sender, messages, 3, 0));

    MUST(symlink("/etc/hostname", "harmless"));
    MUST(open("harmless", O_RDONLY));
    /* i386's creat. A static program's strings lie low enough for it. */
    long result = 8;
    __asm__ volatile("int $0x80" : "+a"(result) : "b"("by-32-bits"), "c"(0600) : "memory", "r8", "r9", "r10", "r11");
    MUST(result);
}

/* Writes a line in each way, and erases it at once. */
static void write_and_erase(const char *path)
{
    static char long_line[100000];
    memset(long_line, 'x', sizeof long_line);
    int file = MUST(open(path, O_WRONLY | O_CREAT | O_APPEND, 0600));
    MUST(write(file, "by write\n", 9) + ftruncate(file, 0));
    MUST(writev(file, (struct iovec[]){{"by ", 3}, {"", 0}, {"writev\n", 7}}, 3) + ftruncate(file, 0));
    MUST(through_ring((struct io_uring_sqe){.opcode = IORING_OP_WRITE, .fd = file, .addr = (uintptr_t) "by ring\n", .len = 8}));
    MUST(unlink(path));
    MUST(pwrite(file, long_line, sizeof long_line, 0));
}

static void flood(int closes, int switches)
{
    MUST(syscall(SYS_setresuid, USER, USER, USER + 1));
    for (int number = 0; number < closes; number++)
        close(FIRST_NUMBER + number);
    for (int number = 1; number <= switches; number++)
        MUST(syscall(SYS_setresuid, -1, USER + number % 2, -1));
}

static void count_slowly(int limit)
{
    become_user();
    for (int number = 0; number < limit; number++) {
        close(FIRST_NUMBER + number);
        usleep(2000);
    }
}

/* As a setuid program. Right after it is root in full, it tells the host in an unused part of their memory. */
static void gain(const char *path, int run)
{
    char *memory = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, MUST(open(path, O_RDWR)), 0);
    MUST(memory == MAP_FAILED ? -1 : syscall(SYS_setresuid, 0, 0, 0, run));
    atomic_store((_Atomic uint32_t *)(void *)(memory + SIGNAL_AT), (uint32_t)run);
    /* It stays busy until the host has looked, as an intruder would. */
    while (atomic_load((_Atomic uint32_t *)(void *)(memory + SIGNAL_AT)) != 0)
        ;
}

int main(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "usual") == 0)
        usual();
    else if (count == 2 && strcmp(arguments[1], "hidden") == 0)
        hidden();
    else if (count == 3 && strcmp(arguments[1], "log") == 0)
        write_and_erase(arguments[2]);
    else if (count == 4 && strcmp(arguments[1], "flood") == 0)
        flood(atoi(arguments[2]), atoi(arguments[3]));
    else if (count == 3 && strcmp(arguments[1], "count") == 0)
        count_slowly(atoi(arguments[2]));
    else if (count == 4 && strcmp(arguments[1], "gain") == 0)
        gain(arguments[2], atoi(arguments[3]));
    else
        return 2;
    return 0;
}
