// The built-ins of CUDA C++ that generated kernels use.
#pragma once

#include <math.h>

#include "checks.h"
#include "cuda_runtime_api.h"
#include "threads.h"

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double2ll_rn(double x) { return llrint(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned word = 0;
    for (int n = 0; n < 4; ++n) word |= ((low | 1ull * high << 32) >> 8 * (choice >> 4 * n & 7) & 0xff) << 8 * n;
    return word;
}

inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
#define __expf expf
#define __fdividef(x, y) ((x) / (y))
#define __sinf sinf
#define __cosf cosf
#define sinpi(x) sin(M_PI * (x))
#define __logf logf
#define __log2f log2f

template <class T>
T atomicAdd(T* at, decltype(+*at) x) {
    const T old = *at;
    return *at += x, old;
}

inline unsigned atomicInc(unsigned* at, unsigned most) {
    const unsigned old = *at;
    return *at = old >= most ? 0 : old + 1, old;
}

inline void __threadfence() {}
inline void atomicMax(unsigned* at, unsigned x) { *at = max(*at, x); }
inline void atomicMin(unsigned* at, unsigned x) { *at = min(*at, x); }
inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned x) {
    const unsigned old = *at;
    if (old == expected) *at = x;
    return old;
}

inline void __syncthreads() { emulator::come(emulator::named[0], emulator::blockDim.x); }
inline int __syncthreads_or(int x) {
    static int any;
    __syncthreads(), any = 0, __syncthreads(), any |= x, __syncthreads();
    const int found = any;
    return __syncthreads(), found;
}

inline void __syncwarp() { emulator::exchange(0); }

template <class T> T __shfl_sync(unsigned, T x, int lane) { return emulator::exchange(x)[lane % 32]; }
template <class T> T __shfl_xor_sync(unsigned, T x, int bits) { return emulator::exchange(x)[threadIdx.x % 32 ^ bits]; }

template <class T>
T __shfl_up_sync(unsigned, T x, int back) {
    const int lane = threadIdx.x % 32;
    return emulator::exchange(x)[lane < back ? lane : lane - back];
}

inline unsigned __ballot_sync(unsigned, bool x) {
    const auto lanes = emulator::exchange(x);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= unsigned(lanes[lane]) << lane;
    return bits;
}

inline int __any_sync(unsigned mask, bool x) { return __ballot_sync(mask, x) != 0; }
inline int __all_sync(unsigned mask, bool x) { return __ballot_sync(mask, x) == ~0u; }

inline int __reduce_min_sync(unsigned, int x) {
    const auto lanes = emulator::exchange(x);
    for (int lane = 0; lane < 32; ++lane) x = min(x, lanes[lane]);
    return x;
}

inline unsigned __reduce_or_sync(unsigned, unsigned x) {
    const auto lanes = emulator::exchange(x);
    for (int lane = 0; lane < 32; ++lane) x |= lanes[lane];
    return x;
}

inline int __reduce_max_sync(unsigned mask, int x) { return ~__reduce_min_sync(mask, ~x); }

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments), const Arguments& arguments) {
    const char* fault = emulator::run(kernel, &arguments, config->grid.x, config->block.x, config->shared_bytes);
    return fault ? cudaErrorLaunchFailure : cudaSuccess;
}

// ATTEND_THREADS is the launch bound of the attention kernel, which tells the host its kind.
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
    *attributes = {ATTEND_THREADS, 80};
    return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, int, int) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, int) {
    *blocks = 1;
    return cudaSuccess;
}
