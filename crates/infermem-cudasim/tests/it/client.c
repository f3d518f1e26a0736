/* Uses both libraries as a linked program does, and ends with a double free. */
#include <stddef.h>
#include <stdio.h>

int cuDriverGetVersion(int *version);
int cuCtxGetDevice(int *device);
int cuMemsetD8_v2(void *address, unsigned char value, size_t bytes);
int cudaGetDeviceCount(int *count);
int cudaSetDevice(int device);
int cudaMalloc(void **address, size_t bytes);
int cudaMallocManaged(void **address, size_t bytes, unsigned flags);
int cudaMallocPitch(void **address, size_t *pitch, size_t width, size_t height);
int cudaMallocAsync(void **address, size_t bytes, void *stream);
int cudaMallocHost(void **address, size_t bytes);
int cudaHostAlloc(void **address, size_t bytes, unsigned flags);
int cudaFree(void *address);
int cudaFreeAsync(void *address, void *stream);
int cudaFreeHost(void *address);
int cudaStreamSynchronize(void *stream);
int cudaDeviceSynchronize(void);

#define CHECK(call) \
    if ((code = (call)) != 0) return printf("%s: %d\n", #call, code), 1

int main(void) {
    int code, version, count, device;
    size_t pitch;
    void *p;
    CHECK(cudaFree(NULL));
    CHECK(cuDriverGetVersion(&version) || cudaGetDeviceCount(&count));
    CHECK(cudaSetDevice(count - 1) || cuCtxGetDevice(&device));
    CHECK(cudaMalloc(&p, 256 << 20) || cuMemsetD8_v2(p, 0, 64) || cudaFree(p));
    CHECK(cudaMallocPitch(&p, &pitch, 4, 8) || cudaFree(p));
    CHECK(cudaMallocAsync(&p, 64, NULL) || cudaFreeAsync(p, NULL) || cudaStreamSynchronize(NULL));
    CHECK(cudaMallocHost(&p, 64) || cudaFreeHost(p));
    CHECK(cudaHostAlloc(&p, 64, 1) || cudaFreeHost(p));
    CHECK(cudaMallocManaged(&p, 64, 1) || cudaDeviceSynchronize());
    long garbage = *(long *)p;
    CHECK(cudaFree(p));
    printf("version %d, device %d, again %d, garbage %lx\n", version, device, cudaFree(p), garbage);
    return 0;
}
