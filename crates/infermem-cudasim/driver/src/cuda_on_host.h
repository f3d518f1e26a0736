// Lets a file of CUDA kernels compile as host C++, and runs them.
//
// Blocks run one at a time. Each thread of a block is a fiber with a stack of its own, which runs
// until it reaches a shuffle, a barrier or its end. A warp goes on by itself through its shuffles,
// and waits for the other warps only at a barrier. The launch's seed picks the order of blocks, warps
// and lanes, so a missing barrier gives wrong values for some seeds.
//
// Device addresses fault on the host. A kernel therefore declares its pointers as `Global<T>`, which
// is `T *` on a GPU, and here a class that has the driver check and translate every access.
//
// The driver's one lock is held throughout, so all of this state can be global.

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

#define __global__
#define __device__ inline
#define __shared__ static
#define __launch_bounds__(threads)

struct uint3 {
    unsigned x, y, z;
};

static uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace cudasim {

// These two are `Window` and `RawLaunch` in kernel_abi.rs.
struct Window {
    size_t address, len_bytes, host_address;
};

struct Launch {
    uint3 grid, block;
    unsigned shared_memory_bytes;
    const char *parameters;
    size_t seed;
    void *memory, *read, *write;
    Window (*locate)(void *memory, size_t address, size_t len_bytes, bool is_write);
    void (*report_violation)(void *memory, const char *rule);
};

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
// Room for the driver's checks, and uneven so that the tops of the stacks share no cache set.
constexpr size_t STACK_BYTES = (256 << 10) + 576;

enum class Stop { Shuffle, Barrier, End, Fault };

// What `__builtin_setjmp` saves. Unlike `swapcontext`, it makes no system call.
using Registers = void *[5];

struct Fiber {
    Registers registers;
    bool has_stack;
    uint3 index;
    Stop stop;
};

static const Launch *launch;
static void (*call_kernel)();
static Fiber fibers[MAX_THREADS];
static Registers scheduler;
// The thread that is running, counted through its block.
static unsigned thread;
// What each lane gave to the latest shuffles. Two sets take turns, since one lane may reach the next
// shuffle before another has read this one.
static uint64_t offered[2][WARP];
static unsigned turn;
// Windows that this launch has used, for reading and for writing, by the address's 64 KiB page.
static Window windows[2][256];

// Other threads run inside these functions, so the compiler must assume nothing about them.
#define CUDASIM_OPAQUE [[gnu::noinline, gnu::noipa]]

CUDASIM_OPAQUE static void jump(Registers to) { __builtin_longjmp(to, 1); }

CUDASIM_OPAQUE static void stop(Stop why) {
    fibers[thread].stop = why;
    if (!__builtin_setjmp(fibers[thread].registers)) jump(scheduler);
    asm volatile("" ::: "memory");
}

// Ends the launch from inside a thread.
[[noreturn]] static void fault(const char *rule) {
    launch->report_violation(launch->memory, rule);
    stop(Stop::Fault);
    __builtin_trap();
}

// A fiber serves its thread of every block of every launch.
static void fiber_main() {
    for (;;) {
        call_kernel();
        stop(Stop::End);
    }
}

CUDASIM_OPAQUE static void start_fiber() {
    static char *stacks;
    static ucontext_t context;
    if (!stacks) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
        stacks = (char *)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    }
    fibers[thread].has_stack = true;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

// Runs `thread` to its next stop.
CUDASIM_OPAQUE static void resume() {
    threadIdx = fibers[thread].index;
    if (__builtin_setjmp(scheduler)) return;
    if (fibers[thread].has_stack) jump(fibers[thread].registers);
    start_fiber();
}

// The index that comes `step`-th of `count`: forwards or backwards, as one bit of the seed says.
static size_t in_order(size_t step, size_t count, unsigned bit) {
    return launch->seed >> bit & 1 ? count - 1 - step : step;
}

// Runs a warp until each lane is at a barrier or has ended. False after a fault.
static bool run_warp(unsigned first, unsigned num_lanes) {
    for (;; turn ^= 1) {
        unsigned num_shuffling = 0;
        for (unsigned step = 0; step < num_lanes; step++) {
            thread = first + in_order(step, num_lanes, 0);
            if (fibers[thread].stop == Stop::End) continue;
            resume();
            if (fibers[thread].stop == Stop::Fault) return false;
            num_shuffling += fibers[thread].stop == Stop::Shuffle;
        }
        if (num_shuffling == 0) return true;
        if (num_shuffling < WARP) {
            launch->report_violation(launch->memory, "some lanes of a warp do not reach its shuffle");
            return false;
        }
    }
}

static bool run_block(unsigned num_threads) {
    unsigned num_warps = (num_threads + WARP - 1) / WARP, num_waiting = num_threads;
    for (unsigned i = 0; i < num_threads; i++) fibers[i].stop = Stop::Barrier;
    while (num_waiting > 0) {
        for (unsigned step = 0; step < num_warps; step++) {
            unsigned first = in_order(step, num_warps, 1) * WARP;
            if (!run_warp(first, num_threads - first < WARP ? num_threads - first : WARP)) return false;
        }
        num_waiting = 0;
        for (unsigned i = 0; i < num_threads; i++) num_waiting += fibers[i].stop == Stop::Barrier;
        if (num_waiting > 0 && num_waiting < num_threads) {
            launch->report_violation(launch->memory, "some threads of a block do not reach its barrier");
            return false;
        }
    }
    return true;
}

static uint3 coordinates(size_t index, uint3 shape) {
    return {unsigned(index % shape.x), unsigned(index / shape.x % shape.y),
            unsigned(index / shape.x / shape.y)};
}

static bool run_grid(const Launch *new_launch, void (*kernel)()) {
    launch = new_launch, call_kernel = kernel, gridDim = launch->grid, blockDim = launch->block;
    memset(windows, 0, sizeof windows);
    unsigned num_threads = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned i = 0; i < num_threads; i++) fibers[i].index = coordinates(i, blockDim);
    size_t num_blocks = size_t(gridDim.x) * gridDim.y * gridDim.z;
    for (size_t step = 0; step < num_blocks; step++) {
        blockIdx = coordinates(in_order(step, num_blocks, 2), gridDim);
        if (run_block(num_threads)) continue;
        // The threads are left in the middle of the kernel, so the next launch starts new ones.
        for (Fiber &fiber : fibers) fiber.has_stack = false;
        return false;
    }
    return true;
}

[[gnu::noinline]] static void find_window(Window &window, size_t address, size_t len_bytes,
                                          size_t alignment, bool is_write) {
    if (address % alignment != 0) fault("an access is not aligned to its type");
    window = launch->locate(launch->memory, address, len_bytes, is_write);
    if (window.len_bytes == 0) fault("an access is out of bounds");
}

// Where the `T` at a device address is kept. An access through a pointer to non-const is a write.
template <class T> inline T *translate(size_t address) {
    constexpr bool is_write = !std::is_const_v<T>;
    Window &window = windows[is_write][address >> 16 & 255];
    size_t offset = address - window.address;
    if (offset >= window.len_bytes || sizeof(T) > window.len_bytes - offset || address % alignof(T))
        find_window(window, address, sizeof(T), alignof(T), is_write);
    return (T *)(window.host_address + (address - window.address));
}

template <class T> inline T shuffle(unsigned mask, T value, unsigned from_lane) {
    if (mask != 0xffffffff) fault("only shuffles of a whole warp are simulated");
    uint64_t *values = offered[turn];
    memcpy(&values[thread % WARP], &value, sizeof value);
    stop(Stop::Shuffle);
    // A lane outside the warp gives the caller its own value back.
    if (from_lane < WARP) memcpy(&value, &values[from_lane], sizeof value);
    return value;
}

// `Compiled` in compiled.rs.
struct Compiled {
    const char *name;
    bool (*run)(size_t, const Launch *);
    size_t num_parameters;
    const size_t *parameter_bytes;
};

// Calls a kernel with the launch's parameters, which lie end to end.
template <auto kernel, class Signature = decltype(kernel)> struct Caller;
template <auto kernel, class... Parameters> struct Caller<kernel, void (*)(Parameters...)> {
    static constexpr size_t sizes[] = {sizeof(Parameters)..., 0};

    template <class T> static T parameter(size_t index) {
        T value;
        size_t offset = 0;
        for (size_t i = 0; i < index; i++) offset += sizes[i];
        memcpy(&value, launch->parameters + offset, sizeof value);
        return value;
    }

    template <size_t... indices> static void call(std::index_sequence<indices...>) {
        kernel(parameter<Parameters>(indices)...);
    }

    static bool run(size_t, const Launch *launch) {
        return run_grid(launch, [] { call(std::index_sequence_for<Parameters...>()); });
    }
};

template <auto kernel> constexpr Compiled compile(const char *name) {
    using Of = Caller<kernel>;
    return {name, Of::run, sizeof Of::sizes / sizeof(size_t) - 1, Of::sizes};
}

} // namespace cudasim

#define CUDASIM_KERNELS(...)                                                   \
    extern "C" const cudasim::Compiled *cudasim_compiled(size_t index) {       \
        static constexpr cudasim::Compiled all[] = {__VA_ARGS__};              \
        return index < sizeof all / sizeof *all ? &all[index] : nullptr;       \
    }

// A pointer to device memory.
template <class T> struct Global {
    size_t address;

    Global() = default;
    explicit Global(size_t address) : address(address) {}
    template <class Other> explicit Global(Global<Other> other) : address(other.address) {}

    Global operator+(size_t count) const { return Global(address + count * sizeof(T)); }
    T &operator*() const { return *cudasim::translate<T>(address); }
    T &operator[](size_t index) const { return *(*this + index); }
};

// The parts of CUDA's library that our kernels use, beyond those of <math.h>.

inline void __syncthreads() { cudasim::stop(cudasim::Stop::Barrier); }

template <class T> inline T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    return cudasim::shuffle(mask, value, (cudasim::thread % cudasim::WARP) ^ bits);
}

template <class T> inline T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    return cudasim::shuffle(mask, value, cudasim::thread % cudasim::WARP - distance);
}

inline float __uint_as_float(unsigned bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
