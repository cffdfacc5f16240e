/* The CUPTI callback that switches the range profiler on for chosen launches, and for no others.
 *
 * It runs on whichever thread launches work, so like buffers.c it must not need the GIL. The
 * structures that are not CUPTI's are repeated in range_profiler.py.
 */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { ENTERING = 0 };

struct driver_call { /* the start of CUpti_CallbackData */
    int site;
    const char *function;
    const void *parameters;
    void *result;
    const char *symbol;
    void *context;
    uint32_t context_id;
    uint64_t *note; /* kept from a call's entry to its exit */
};

struct step {
    int (*function)(void *);
    void *parameters;
};

struct choice {
    const char *symbol;
    long earlier;   /* launches of this kernel that are still to pass */
    uint8_t *image; /* where its counters go */
    int is_read;
};

struct plan {
    struct step start, stop, decode, clear;
    void *context;
    const uint8_t *image; /* what `decode` fills */
    size_t image_bytes;
    struct choice *choices;
    size_t count;
    double seconds_left; /* for replays; the call's own time does not count */
    int status;          /* the first error of a step */
    atomic_int is_busy;
    double began;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int starts_with(const char *text, const char *start) {
    return text && strncmp(text, start, strlen(start)) == 0;
}

static int succeeds(struct plan *plan, struct step step) {
    int status = step.function(step.parameters);
    if (!plan->status) plan->status = status;
    return !status;
}

static void before_launch(struct plan *plan, const struct driver_call *call) {
    size_t chosen = 0; /* counts from 1 */
    for (size_t i = 0; i < plan->count; i++) {
        struct choice *choice = &plan->choices[i];
        if (strcmp(choice->symbol, call->symbol) == 0 && choice->earlier-- == 0) chosen = i + 1;
    }
    if (!chosen || plan->status || plan->seconds_left <= 0) return;
    if (atomic_exchange(&plan->is_busy, 1)) return;
    plan->began = now();
    if (succeeds(plan, plan->start)) {
        *call->note = chosen;
    } else {
        plan->is_busy = 0;
    }
}

static void after_launch(struct plan *plan, struct choice *choice) {
    if (succeeds(plan, plan->stop) && succeeds(plan, plan->decode)) {
        memcpy(choice->image, plan->image, plan->image_bytes);
        choice->is_read = 1;
        succeeds(plan, plan->clear);
    }
    plan->seconds_left -= now() - plan->began;
    plan->is_busy = 0;
}

void truelap_replay_chosen(struct plan *plan, int domain, uint32_t id,
                           const struct driver_call *call) {
    (void)domain, (void)id;
    /* A replay waits for the GPU, which would break the capture of a CUDA graph. */
    if (starts_with(call->function, "cuStreamBeginCapture")) plan->seconds_left = 0;
    if (!starts_with(call->function, "cuLaunchKernel") || call->context != plan->context) return;
    if (call->site == ENTERING) {
        *call->note = 0;
        if (call->symbol) before_launch(plan, call);
    } else if (*call->note > 0 && *call->note <= plan->count && plan->is_busy) {
        after_launch(plan, &plan->choices[*call->note - 1]);
    }
}
