/* Runs tasks on the OpenMP pool that torch has loaded. Linking an OpenMP runtime here could
 * start a second pool, whose threads would compete with torch's spinning ones. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "kernels.h"

#define WORK_PER_THREAD 32768 /* below this, waking a thread costs more than it saves */
#define CLAIMS_PER_THREAD 8

/* GNU's entry point, which the LLVM and Intel runtimes export too. */
static void (*gomp_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);

bool find_thread_pool(void) {
    *(void **)&gomp_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return gomp_parallel != NULL;
}

typedef struct {
    void (*task)(const void *, int64_t);
    const void *context;
    int64_t count, claim, next;
} Queue;

static void drain(void *argument) {
    Queue *queue = argument;
    for (;;) {
        int64_t start = __atomic_fetch_add(&queue->next, queue->claim, __ATOMIC_RELAXED);
        if (start >= queue->count) return;
        for (int64_t i = start; i < MIN(start + queue->claim, queue->count); i++)
            queue->task(queue->context, i);
    }
}

void parallel_for(int64_t count, int64_t work, int threads, void (*task)(const void *, int64_t),
                  const void *context) {
    int64_t useful = MAX(1, MIN(MIN(threads, count), work / WORK_PER_THREAD));
    Queue queue = {task, context, count, MAX(1, count / (useful * CLAIMS_PER_THREAD)), 0};
    /* The team keeps torch's size, because libgomp ends the threads that a smaller one omits. */
    if (useful > 1 && gomp_parallel)
        gomp_parallel(drain, &queue, threads, 0);
    else
        drain(&queue);
}
