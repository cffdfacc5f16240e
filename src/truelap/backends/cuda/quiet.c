/* Waits until no other thread of this process is running.
 *
 * The caller keeps the GIL throughout. So every other Python thread ends the native call that it
 * is in, and then sleeps until the GIL is free, as do the threads that worked for it.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Threads are checked one by one, so a single look can miss a thread that wakes an earlier one. */
enum { QUIET_LOOKS = 2, MICROSECONDS_APART = 200 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int is_running(long thread) {
    char path[64], stat[128];
    snprintf(path, sizeof path, "/proc/self/task/%ld/stat", thread);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0; /* it has ended */
    ssize_t length = read(file, stat, sizeof stat - 1);
    close(file);
    stat[length > 0 ? length : 0] = '\0';
    /* The state follows the name, which is in brackets. D is a wait inside the kernel. */
    const char *name_end = strrchr(stat, ')');
    return name_end && name_end[1] && (name_end[2] == 'R' || name_end[2] == 'D');
}

static int another_is_running(void) {
    DIR *threads = opendir("/proc/self/task");
    if (threads == NULL) return 0;
    long own = syscall(SYS_gettid);
    int found = 0;
    for (struct dirent *entry; !found && (entry = readdir(threads));) {
        long thread = atol(entry->d_name);
        found = thread > 0 && thread != own && is_running(thread);
    }
    closedir(threads);
    return found;
}

/* Some threads never sleep, so after `timeout` seconds the wait ends all the same. */
void truelap_wait_until_quiet(double timeout) {
    double deadline = now() + timeout;
    for (int quiet = 0; quiet < QUIET_LOOKS && now() < deadline;) {
        usleep(MICROSECONDS_APART);
        quiet = another_is_running() ? 0 : quiet + 1;
    }
}
