/* Samples one thread's native stack at intervals of wall time.
 *
 * Most of a first call passes inside libraries that report nothing, and CUPTI slows the very loading
 * that it would record. This runs only in the throwaway process of a cold start.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    DEEPEST = 200,                /* frames in a sample; the innermost ones show the cause */
    WORDS = 1 << 24,              /* of the buffer: 128 MiB, of which only used pages take memory */
    MOST_THREADS = 17,            /* the caller's, and an autograd thread for each of 16 GPUs */
    SAMPLES_PER_AGE = 200,        /* the period is a stage's age over this, so 0.5% of it */
    LONGEST_PERIOD_NS = 10000000, /* 10 ms, so that long stages still show their shorter causes */
    WAITS_BETWEEN_SEARCHES = 10,  /* for new autograd threads, as a search reads much of /proc */
};
enum state { SAFE_TO_SIGNAL, WAITING_FOR_A_THREAD, ASLEEP };

/* Each sample is: when it began and ended (ns), the calling thread's page faults since its last
 * sample, a depth, and that many addresses, innermost first. */
uint64_t *truelap_samples;
size_t truelap_words_used;

static struct thread { pid_t id; int status; } threads[MOST_THREADS];
static int thread_count, has_syscall_file;
static volatile int running;
static volatile uint64_t stage_began, shortest_period = LONGEST_PERIOD_NS;
static sem_t new_stage;
static pthread_t sampler;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void record(uint64_t began, long faults, void **frames, int depth) {
    if (truelap_words_used > WORDS - MOST_THREADS * 2 * DEEPEST) return;
    uint64_t *sample =
        truelap_samples + __atomic_fetch_add(&truelap_words_used, 4 + depth, __ATOMIC_RELAXED);
    for (int i = 0; i < depth; i++) sample[4 + i] = (uintptr_t)frames[i];
    sample[0] = began, sample[1] = now(), sample[2] = faults, sample[3] = depth;
}

static long new_page_faults(void) {
    static long seen;
    struct rusage usage;
    if (syscall(SYS_gettid) != threads[0].id || getrusage(RUSAGE_THREAD, &usage)) return 0;
    long fresh = usage.ru_minflt - seen;
    seen = usage.ru_minflt;
    return fresh;
}

static void on_signal(int number) {
    (void)number;
    int saved = errno;
    void *frames[DEEPEST];
    uint64_t began = now();
    record(began, new_page_faults(), frames, backtrace(frames, DEEPEST));
    errno = saved;
}

static int open_for(pid_t id, const char *file) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", (int)id, file);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static void watch(pid_t id) {
    for (int i = 0; i < thread_count; i++)
        if (threads[i].id == id) return;
    if (thread_count < MOST_THREADS)
        threads[thread_count++] =
            (struct thread){id, open_for(id, has_syscall_file ? "syscall" : "stat")};
}

/* PyTorch runs a GPU's backward pass on threads of its own, while the caller waits. */
static void watch_autograd_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; tasks && (task = readdir(tasks));) {
        char name[16] = "";
        int file = open_for(atoi(task->d_name), "comm");
        if (file < 0) continue;
        if (read(file, name, 11) == 11 && !strcmp(name, "pt_autograd")) watch(atoi(task->d_name));
        close(file);
    }
    if (tasks) closedir(tasks);
}

/* A signal would cut a sleep or a poll short. The other blocking calls restart by themselves. */
static enum state state_of(struct thread thread) {
    char text[128] = "";
    if (pread(thread.status, text, sizeof text - 1, 0) <= 0) return ASLEEP;
    if (!has_syscall_file) return strstr(text, ") S") ? ASLEEP : SAFE_TO_SIGNAL;
    if (text[0] == 'r' || text[0] == '-') return SAFE_TO_SIGNAL; /* running, or in a page fault */
    switch (atoi(text)) {
    case SYS_futex:
        return WAITING_FOR_A_THREAD;
    case SYS_ioctl: case SYS_read: case SYS_pread64: case SYS_openat: case SYS_close:
    case SYS_mmap: case SYS_munmap: case SYS_newfstatat: case SYS_wait4:
        return SAFE_TO_SIGNAL;
    default:
        return ASLEEP;
    }
}

/* Returns 0 if a new stage cut the wait short. The period grows with the stage's age, so that short
 * stages are finely sampled and long ones hardly slowed. */
static int wait_one_period(void) {
    uint64_t period = (now() - stage_began) / SAMPLES_PER_AGE;
    if (period < shortest_period) period = shortest_period;
    if (period > LONGEST_PERIOD_NS) period = LONGEST_PERIOD_NS;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + period) / 1000000000;
    until.tv_nsec = (until.tv_nsec + period) % 1000000000;
    return sem_timedwait(&new_stage, &until) != 0;
}

static void *sample(void *unused) {
    for (unsigned waited = 0; running;) {
        if (!wait_one_period()) continue;
        int chosen = 0;
        enum state state = state_of(threads[0]);
        if (state != SAFE_TO_SIGNAL && waited++ % WAITS_BETWEEN_SEARCHES == 0)
            watch_autograd_threads();
        for (int i = 1; state != SAFE_TO_SIGNAL && i < thread_count; i++)
            if (state_of(threads[i]) == SAFE_TO_SIGNAL) chosen = i, state = SAFE_TO_SIGNAL;
        if (state == ASLEEP)
            record(now(), 0, NULL, 0);
        else /* By default SIGURG is ignored, so a stray one does no harm. */
            syscall(SYS_tgkill, getpid(), threads[chosen].id, SIGURG);
    }
    return unused;
}

/* Starts sampling the calling thread. Returns 0 if it did. */
int truelap_sampler_start(void) {
    void *frame;
    backtrace(&frame, 1); /* The first use loads the unwinder, which a signal handler must not. */
    truelap_samples = calloc(WORDS, sizeof *truelap_samples);
    has_syscall_file = access("/proc/self/syscall", R_OK) == 0;
    watch(syscall(SYS_gettid));
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    if (!truelap_samples || threads[0].status < 0 || sigaction(SIGURG, &action, NULL)) return -1;
    sem_init(&new_stage, 0, 0);
    new_page_faults();
    running = 1;
    return pthread_create(&sampler, NULL, sample, NULL);
}

void truelap_sampler_begin_stage(int shortest_period_ns) {
    stage_began = now();
    shortest_period = shortest_period_ns;
    sem_post(&new_stage);
}

void truelap_sampler_stop(void) {
    running = 0;
    sem_post(&new_stage);
    pthread_join(sampler, NULL);
}
