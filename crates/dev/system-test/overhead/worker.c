/* A file-heavy worker: it makes, writes, reads and removes so many small files, and prints the seconds that took.
 * usage: worker FILES */

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
    struct timespec time = {0};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int count, char **arguments)
{
    static char page[4096];
    double began = now();
    for (int left = count == 2 ? atoi(arguments[1]) : 0; left > 0; left--) {
        int file = open("work", O_WRONLY | O_CREAT | O_EXCL, 0600);
        if (file < 0 || write(file, page, sizeof page) != sizeof page || close(file) != 0)
            return 1;
        file = open("work", O_RDONLY);
        if (file < 0 || read(file, page, sizeof page) != sizeof page || close(file) != 0 || unlink("work") != 0)
            return 1;
    }
    printf("%.3f\n", now() - began);
    return 0;
}
