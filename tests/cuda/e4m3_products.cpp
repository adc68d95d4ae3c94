// A prompt on a cache of e4m3, whose pages lie in reverse. All keys are 0, and a value is 1 in one
// channel that its page and its head choose. So an output is the share of a row's keys in one page.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#include "narrow.h"

template <class T>
T* on_device(const std::vector<T>& values) {
    void* copy;
    cudaMalloc(&copy, values.size() * sizeof(T));
    cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
    return static_cast<T*>(copy);
}

int main() {
    const int pages = 10, tokens = 16 * pages, row = 2 * 64;
    std::vector<uint8_t> values(tokens * row);
    std::vector<uint16_t> out(tokens * row);
    std::vector<int> table(pages);
    for (int n = 0; n < pages; ++n) table[n] = pages - 1 - n;

    attnc_narrow_args call = attnc_narrow_defaults();
    call.tokens = tokens, call.requests = 1, call.pages = call.table_stride = call.table_width = pages;
    call.cu_q_lens = on_device(std::vector<int>{0, tokens}), call.kv_lens = call.cu_q_lens + 1;
    call.block_table = on_device(table), call.q = on_device(out), call.out = on_device(out);
    call.k_cache = on_device(values);
    for (int k = 0; k < tokens; ++k)
        for (int g = 0; g < 2; ++g) values[(table[k / 16] * 16 + k % 16) * row + g * 64 + k / 16 + 50 * g] = 0x38;
    call.v_cache = on_device(values);
    call.q_token_stride = call.out_token_stride = call.k_slot_stride = call.v_slot_stride = row;
    call.q_head_stride = call.out_head_stride = call.k_head_stride = call.v_head_stride = 64;
    call.k_page_stride = call.v_page_stride = 16 * row;
    size_t bytes;
    if (attnc_narrow_workspace_bytes(&call, &bytes)) return 1;
    call.workspace = on_device(std::vector<unsigned char>(bytes, 0xff));
    if (attnc_narrow_plan(&call, nullptr) || attnc_narrow_attention(&call, nullptr)) return 1;
    cudaMemcpy(out.data(), call.out, 2 * out.size(), cudaMemcpyDeviceToHost);

    int wrong = 0;
    for (int i = 0; i < tokens * row; ++i) {
        const int seen = i / row + 1, page = i % 64 - 50 * (i / 64 % 2);
        const uint32_t bits = out[i] << 16;
        float got;
        std::memcpy(&got, &bits, sizeof got);
        wrong += !(std::fabs(got * seen - (page < 0 ? 0 : std::clamp(seen - 16 * page, 0, 16))) < 0.1f);
    }
    std::printf("%d wrong\n", wrong);
}
