// As much of the CUDA runtime as the generated entry points and the C++ example call.
#pragma once

#include <cstdlib>
#include <cstring>

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorLaunchFailure };
enum { cudaDevAttrMultiProcessorCount, cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaLaunchAttributeProgrammaticStreamSerialization };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
using cudaStream_t = void*;

struct dim3 {
    unsigned x;
    explicit dim3(unsigned x) : x(x) {}
};

struct cudaFuncAttributes { int maxThreadsPerBlock, ptxVersion; };

struct cudaLaunchAttribute {
    int id;
    struct { int programmaticStreamSerializationAllowed; } val;
};

struct cudaLaunchConfig_t {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
    cudaLaunchAttribute* attributes;
    unsigned count;
};

namespace emulator {

// What stands for a tensor map. `EmulatedModule.tensor_map` packs the same.
struct Map {
    const char* start;
    long long sizes[4], strides[3], rows;
};

inline int encode(Map* map, int, unsigned, const char* start, const long long* sizes, const long long* strides, const unsigned* box) {
    *map = {start, {sizes[0], sizes[1], sizes[2], sizes[3]}, {strides[0], strides[1], strides[2]}, box[1]};
    return !sizes[1] || !sizes[3];
}

}  // namespace emulator

enum { cudaEnableDefault };

inline cudaError_t cudaGetDriverEntryPoint(const char*, void** found, int) { return *found = (void*)emulator::encode, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error ? "an error" : "no error"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* cores, int, int) { return *cores = 3, cudaSuccess; }
inline cudaError_t cudaFreeAsync(void* at, cudaStream_t) { return free(at), cudaSuccess; }
inline cudaError_t cudaMallocAsync(void** at, size_t bytes, cudaStream_t) { return *at = memset(malloc(bytes), 0xff, bytes), cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* at, int byte, size_t bytes, cudaStream_t) { return memset(at, byte, bytes), cudaSuccess; }
inline cudaError_t cudaFree(void* at) { return free(at), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) { return memcpy(to, from, bytes), cudaSuccess; }
inline cudaError_t cudaMalloc(void** at, size_t bytes) { return *at = memset(malloc(bytes), 0xff, bytes), cudaSuccess; }
