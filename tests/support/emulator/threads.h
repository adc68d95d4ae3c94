// CUDA's threads on one CPU thread. Blocks run in turn, and a block's threads are coroutines whose
// warps run in a seeded random order, so that a missing wait shows as a wrong result.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulator {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 256 << 10, SHARED_BYTES = 232448;

struct Index { unsigned x; };

// Lets all go once `count` have come.
struct Barrier { unsigned waiting, round; };

struct Thread {
    jmp_buf resume;
    bool started, ended;
    // It sleeps while `*watched` equals `seen`.
    const unsigned* watched;
    unsigned seen, exchanges;
    char* stack;
};

struct Warp {
    Barrier barrier;
    alignas(16) unsigned char slots[2][32][32];
};

inline Index threadIdx, blockIdx, blockDim, gridDim;
inline Thread threads[MOST_THREADS];
inline Warp warps[MOST_THREADS / 32];
inline Barrier named[16];
alignas(1024) inline unsigned char shared[SHARED_BYTES];
inline unsigned shared_bytes;
inline jmp_buf scheduler;
inline void (*body)();
// Called when no thread can go on, and now and then. It says whether anything was in flight.
inline bool (*deliver)();
inline const char* fault;
inline bool is_running;
inline unsigned long long state = 1;

inline unsigned draw() { return (state = state * 6364136223846793005ull + 1442695040888963407ull) >> 33; }

[[noreturn]] inline void fail(const char* why) {
    fault = why;
    _longjmp(scheduler, 1);
}

inline void sleep_while(const unsigned& word, unsigned seen) {
    Thread& self = threads[threadIdx.x];
    self.watched = &word;
    self.seen = seen;
    if (word == seen && !_setjmp(self.resume)) _longjmp(scheduler, 1);
}

inline void come(Barrier& barrier, unsigned count, bool waits = true) {
    const unsigned round = barrier.round;
    if (++barrier.waiting == count) barrier = {0, round + 1};
    if (waits) sleep_while(barrier.round, round);
}

// Every lane's `x`, valid until the exchange after the next.
template <class T>
struct Lanes {
    const unsigned char (*slots)[32];
    const T& operator[](int lane) const { return *reinterpret_cast<const T*>(slots[lane]); }
};

template <class T>
__attribute__((noinline)) Lanes<T> exchange(const T& x) {
    static_assert(sizeof(T) <= 32);
    Warp& warp = warps[threadIdx.x / 32];
    auto slots = warp.slots[threads[threadIdx.x].exchanges++ % 2];
    memcpy(slots[threadIdx.x % 32], &x, sizeof x);
    come(warp.barrier, 32);
    return {slots};
}

inline void enter() {
    body();
    threads[threadIdx.x].ended = true;
    _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline bool step(unsigned index) {
    Thread& thread = threads[index];
    if (thread.ended || (thread.started && *thread.watched == thread.seen)) return false;
    threadIdx.x = index;
    if (_setjmp(scheduler)) return true;
    if (thread.started) _longjmp(thread.resume, 1);
    thread.started = true;
    if (!thread.stack) thread.stack = static_cast<char*>(malloc(STACK_BYTES));
    static ucontext_t context;
    if (!context.uc_stack.ss_sp) getcontext(&context);
    context.uc_stack = {thread.stack, 0, STACK_BYTES};
    makecontext(&context, enter, 0);
    setcontext(&context);
    abort();
}

inline void run_block() {
    const unsigned count = blockDim.x / 32;
    memset(shared, 0xff, shared_bytes);  // NaN in every format
    for (Barrier& barrier : named) barrier = {};
    for (Warp& warp : warps) warp.barrier = {};
    for (unsigned n = 0; n < blockDim.x; ++n) threads[n].started = threads[n].ended = false, threads[n].exchanges = 0;
    while (!fault) {
        // One warp runs for a while, or as far as it can.
        bool moved = false;
        for (unsigned tried = 0, first = draw(); tried < count && !moved; ++tried) {
            for (unsigned turns = draw() % 2 ? 1 + draw() % 8 : ~0u; turns-- && !fault;) {
                bool any = false;
                for (unsigned lane = 0; lane < 32 && !fault; ++lane) any |= step((first + tried) % count * 32 + lane);
                if (!any) break;
                moved = true;
            }
        }
        if (deliver && (!moved || draw() % 16 == 0)) moved |= deliver();
        if (!moved) break;
    }
    for (unsigned index = 0; index < blockDim.x && !fault; ++index)
        if (!threads[index].ended) fault = "deadlock";
}

// Null, or what went wrong.
template <class Arguments>
const char* run(void (*kernel)(Arguments), const void* arguments, unsigned blocks, unsigned count, unsigned bytes) {
    static void (*entry)(Arguments);
    static Arguments given;
    entry = kernel;
    memcpy(&given, arguments, sizeof given);
    body = [] { entry(given); };
    gridDim.x = blocks, blockDim.x = count, shared_bytes = bytes, fault = nullptr;
    if (bytes > SHARED_BYTES || count > MOST_THREADS || blocks == 0) return "no device takes this launch";
    is_running = true;
    for (unsigned done = 0, first = draw() % blocks; done < blocks && !fault; ++done) {
        blockIdx.x = (first + done) % blocks;
        run_block();
    }
    is_running = false;
    return fault;
}

}  // namespace emulator
