/* CUPTI's two buffer callbacks.
 *
 * CUPTI calls them on whichever thread launches work, while it holds its own locks. Written in
 * Python they would need the GIL there, and deadlock against a thread that holds the GIL and is
 * launching too. Nothing here uses Python or CUDA: ctypes loads it, and it builds without headers.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

enum { BUFFER_BYTES = 256 * 1024, SLOTS = 4096 };

static struct {
    uint8_t *buffer; /* NULL in a free slot */
    size_t filled;
    int completed;
} slots[SLOTS];
static size_t slots_touched;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Buffers that may exist at once. Beyond it CUPTI drops records, and counts them. */
size_t truelap_buffer_limit = SLOTS;

void truelap_buffer_requested(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < SLOTS && i < truelap_buffer_limit; i++) {
        if (slots[i].buffer == NULL) {
            *buffer = slots[i].buffer = malloc(BUFFER_BYTES);
            slots[i].completed = 0;
            if (i >= slots_touched) slots_touched = i + 1;
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0; /* as many as fit */
}

/* A buffer that is in no slot was lent by an earlier profiler, and is not ours to read or free. */
void truelap_buffer_completed(void *context, uint32_t stream, uint8_t *buffer, size_t size,
                              size_t filled) {
    (void)context, (void)stream, (void)size;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; buffer != NULL && i < slots_touched; i++) {
        if (slots[i].buffer == buffer) {
            slots[i].filled = filled;
            slots[i].completed = 1;
        }
    }
    pthread_mutex_unlock(&lock);
}

/* Hands over one completed buffer, or NULL. The caller gives it to truelap_buffer_free. */
uint8_t *truelap_buffer_take(size_t *filled) {
    uint8_t *buffer = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; buffer == NULL && i < slots_touched; i++) {
        if (slots[i].buffer != NULL && slots[i].completed) {
            buffer = slots[i].buffer;
            *filled = slots[i].filled;
            slots[i].buffer = NULL;
        }
    }
    pthread_mutex_unlock(&lock);
    return buffer;
}

void truelap_buffer_free(uint8_t *buffer) { free(buffer); }
