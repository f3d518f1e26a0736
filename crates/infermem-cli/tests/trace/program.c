/* A CUDA program that knows nothing of infermem. Its argument says what it does, and it prints
   each address that it is given. -DRUNTIME makes it use the runtime API. */

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call) do { if (call) { fprintf(stderr, "failed: %s\n", #call); _exit(99); } } while (0)
#define MIB (1 << 20)

#ifdef RUNTIME
int cudaSetDevice(int), cudaFree(void *), cudaMalloc(void **, size_t);
int cudaMallocManaged(void **, size_t, unsigned), cudaMallocPitch(void **, size_t *, size_t, size_t);
#define ALLOC cudaMalloc
#define MANAGED cudaMallocManaged
#define PITCHED cudaMallocPitch
#define FREE cudaFree
static void attach(void) { OK(cudaSetDevice(0)); }
static void start(void) { attach(); OK(cudaFree(NULL)); }
#else
int cuInit(unsigned), cuCtxCreate_v2(void **, unsigned, int), cuCtxSetCurrent(void *);
int cuMemFree_v2(void *), cuMemAlloc_v2(void **, size_t), cuMemAllocManaged(void **, size_t, unsigned);
int cuMemAllocPitch_v2(void **, size_t *, size_t, size_t, unsigned);
#define ALLOC cuMemAlloc_v2
#define MANAGED cuMemAllocManaged
#define PITCHED(p, pitch, width, height) cuMemAllocPitch_v2(p, pitch, width, height, 4)
#define FREE cuMemFree_v2
static void *context;
static void attach(void) { OK(cuCtxSetCurrent(context)); }
static void start(void) { OK(cuInit(0)); OK(cuCtxCreate_v2(&context, 0, 0)); }
#endif

static void *show(void *p) { dprintf(1, "%zu\n", (size_t)p); return p; }
static void *alloc(size_t size) { void *p; OK(ALLOC(&p, size)); return show(p); }

static void table(void) {
    void *a, *b;
    size_t pitch;
    OK(FREE(alloc(64)));
    OK(FREE(alloc(256 * MIB)));
    a = alloc(MIB), b = alloc(MIB);
    OK(FREE(b));
    OK(FREE(a));
    OK(MANAGED(&a, 64, 1));
    OK(FREE(show(a)));
    OK(PITCHED(&a, &pitch, 4, 8));
    OK(FREE(show(a)));
    OK(!ALLOC(&a, (size_t)1 << 60));
}

static void *churn(void *index) {
    attach();
    for (size_t round = 1; round <= 100; round++) {
        void *p;
        OK(ALLOC(&p, (size_t)index * 100 + round));
        OK(FREE(p));
    }
    return NULL;
}

static void threads(void) {
    pthread_t ids[8];
    for (size_t i = 0; i < 8; i++) OK(pthread_create(&ids[i], NULL, churn, (void *)i));
    for (size_t i = 0; i < 8; i++) OK(pthread_join(ids[i], NULL));
}

static void *cancelled(void *unused) {
    void *p;
    attach();
    /* The first allocation has a cancellation point in the simulator itself. */
    OK(FREE(alloc(1)));
    OK(pthread_cancel(pthread_self()));
    OK(ALLOC(&p, 9));
    OK(FREE(p));
    pthread_testcancel();
    return unused;
}

static void cancel(void) {
    pthread_t id;
    void *result;
    OK(pthread_create(&id, NULL, cancelled, NULL));
    OK(pthread_join(id, &result));
    OK(result != PTHREAD_CANCELED);
}

static void join(void) { int status; wait(&status); OK(status); }

static void children(char *self) {
    if (!fork()) { start(); alloc(7); exit(0); }
    join();
    start();
    void *kept = alloc(1000);
    if (!fork()) { FREE(kept); exit(0); }
    join();
    if (!fork()) OK(execl(self, self, "leak", NULL));
    join();
    OK(FREE(kept));
}

int main(int argc, char **argv) {
#define IS(mode) (argc > 1 && !strcmp(argv[1], mode))
    if (IS("children")) return children(argv[0]), 0;
    if (IS("close")) for (int fd = 3; fd < 256; fd++) close(fd);
    start();
    if (IS("table")) return table(), 0;
    if (IS("cancel")) return cancel(), 0;
    if (IS("threads")) return threads(), 0;

    void *freed = alloc(300);
    alloc(200);
    OK(FREE(freed));
    if (IS("no-files")) OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}));
    alloc(100);
    if (IS("_exit")) _exit(7);
    if (IS("kill")) raise(SIGKILL);
    if (IS("crash")) { OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0})); raise(SIGSEGV); }
    if (IS("exec")) OK(execl(argv[0], argv[0], "leak", NULL));
    return 0;
}
