// Attention from C++, with no Python at run time: caches a prompt, then decodes one token.
//
//     attnc gen gpt_oss_local --target cuda -o build
//     nvcc -std=c++17 -gencode=arch=compute_90a,code=sm_90a -Ibuild/cuda -o build/call_from_cpp
//         examples/call_from_cpp.cpp build/cuda/gpt_oss_local.cu
//
// For another GPU, give its architecture instead, as in -arch=sm_80.

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <vector>

#include "gpt_oss_local.h"

namespace {

constexpr int HEADS = 64, KV_HEADS = 8, DIM = 64, PAGE = 16, WINDOW = 128;
constexpr int CONTEXT = 150, PAGES = (CONTEXT + PAGE - 1) / PAGE;

void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::fprintf(stderr, "CUDA failed: %s\n", cudaGetErrorString(status));
    std::exit(1);
}

// The memory lasts until the program ends.
template <class T>
T* on_device(const std::vector<T>& values) {
    void* copy;
    check(cudaMalloc(&copy, values.size() * sizeof(T)));
    check(cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return static_cast<T*>(copy);
}

// Exact for the numbers of this example.
uint16_t to_bf16(float x) {
    uint32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    return bits >> 16;
}

// The two structs name a cache's fields alike.
template <class Args>
void set_caches(Args& args, uint16_t* keys, uint16_t* values) {
    args.k_cache = keys;
    args.v_cache = values;
    args.k_page_stride = args.v_page_stride = PAGE * KV_HEADS * DIM;
    args.k_slot_stride = args.v_slot_stride = KV_HEADS * DIM;
    args.k_head_stride = args.v_head_stride = DIM;
    args.pages = PAGES;
}

}  // namespace

int main() {
    const cudaStream_t stream = nullptr;
    const std::vector<uint16_t> zeros(PAGES * PAGE * KV_HEADS * DIM);
    uint16_t *k_cache = on_device(zeros), *v_cache = on_device(zeros);

    // Every key is 0, and every channel of a value is its position.
    std::vector<uint16_t> values(CONTEXT * KV_HEADS * DIM);
    for (size_t i = 0; i < values.size(); ++i) values[i] = to_bf16(i / (KV_HEADS * DIM));
    std::vector<int> slots(CONTEXT), pages(PAGES);
    std::iota(slots.begin(), slots.end(), 0);
    std::iota(pages.begin(), pages.end(), 0);

    attnc_gpt_oss_local_append_args prompt{};
    set_caches(prompt, k_cache, v_cache);
    prompt.tokens = CONTEXT;
    prompt.slots = on_device(slots);
    prompt.slots_stride = 1;
    prompt.k = on_device(zeros);
    prompt.v = on_device(values);
    prompt.new_k_token_stride = prompt.new_v_token_stride = KV_HEADS * DIM;
    prompt.new_k_head_stride = prompt.new_v_head_stride = DIM;
    prompt.k_scale = prompt.v_scale = 1.0f;
    check(attnc_gpt_oss_local_append(&prompt, stream));

    std::vector<uint16_t> out(HEADS * DIM);
    attnc_gpt_oss_local_args call = attnc_gpt_oss_local_defaults();
    set_caches(call, k_cache, v_cache);
    call.tokens = call.requests = 1;
    call.cu_q_lens = on_device<int>({0, 1});
    call.kv_lens = on_device<int>({CONTEXT});
    call.block_table = on_device(pages);
    call.table_stride = call.table_width = PAGES;
    call.q = on_device(zeros);
    call.out = on_device(out);
    call.q_token_stride = call.out_token_stride = HEADS * DIM;
    call.q_head_stride = call.out_head_stride = DIM;
    call.in_sinks = on_device(std::vector<float>(HEADS, std::log(float(WINDOW))));
    call.len0_sinks = HEADS;
    call.stride0_sinks = 1;

    size_t bytes;
    check(attnc_gpt_oss_local_workspace_bytes(&call, &bytes));
    check(cudaMalloc(&call.workspace, bytes));
    check(attnc_gpt_oss_local_plan(&call, stream));
    check(attnc_gpt_oss_local_attention(&call, stream));
    check(cudaMemcpy(out.data(), call.out, out.size() * sizeof(uint16_t), cudaMemcpyDeviceToHost));

    // The window's positions average 85.5, and the sink weighs as much as all of its keys.
    size_t right = 0;
    for (const uint16_t x : out) right += x == to_bf16(85.5f / 2);
    std::printf("%zu of %zu outputs are 42.75\n", right, out.size());
    return right != out.size();
}
