/* With -DDRIVER, a driver that does what the simulator does not: its entry points call each other,
   most are missing, and it can lose memory unseen. Without, a program that uses it. */

#include <stddef.h>

int cuMemAlloc_v2(size_t *, size_t), cuMemAllocManaged(size_t *, size_t, unsigned);
int cuDevicePrimaryCtxRetain(size_t *, int), cuDevicePrimaryCtxRelease_v2(int);
int cuDevicePrimaryCtxReset_v2(int);
void lose_last(void);

#ifdef DRIVER
static size_t next = 4096;
static int retains;
int cuMemAlloc_v2(size_t *p, size_t size) { *p = next += 4096; return !size; }
int cuMemAllocManaged(size_t *p, size_t size, unsigned flags) { return cuMemAlloc_v2(p, size); }
int cuCtxGetCurrent(size_t *context) { *context = 1; return 0; }
int cuDevicePrimaryCtxGetState(int d, unsigned *flags, int *active) { *active = retains > 0; return 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int d) { retains++; return cuCtxGetCurrent(context); }
int cuDevicePrimaryCtxRelease_v2(int d) { retains--; return 0; }
int cuDevicePrimaryCtxReset_v2(int d) { return d; }
void lose_last(void) { next -= 4096; }
#else
int main(void) {
    size_t p;
    cuDevicePrimaryCtxRetain(&p, 0), cuDevicePrimaryCtxRetain(&p, 0);
    cuMemAllocManaged(&p, 1, 1);
    cuDevicePrimaryCtxReset_v2(0);
    cuMemAlloc_v2(&p, 2), lose_last(), cuMemAlloc_v2(&p, 3);
    cuDevicePrimaryCtxRelease_v2(0);
    cuMemAlloc_v2(&p, 4);
    return cuDevicePrimaryCtxRelease_v2(0);
}
#endif
