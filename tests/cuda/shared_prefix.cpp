// Requests that share so many pages of zeros, and then each have a page of ones. All keys are 0, so
// an output is the share of ones. Then one request's table changes, and the plan does not.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <vector>

#include "shared.h"

template <class T>
T* on_device(const std::vector<T>& values) {
    void* copy;
    cudaMalloc(&copy, values.size() * sizeof(T));
    cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
    return static_cast<T*>(copy);
}

int main(int, char** words) {
    const int requests = 24, shared = atoi(words[1]), width = shared + 1, page = 16 * 64, row = 4 * 64;
    std::vector<uint16_t> values((shared + requests) * page), out(requests * row);
    std::vector<int> offsets(requests + 1), table(requests * width);
    std::iota(offsets.begin(), offsets.end(), 0);
    for (int i = 0; i < requests * width; ++i) table[i] = i % width < shared ? i % width : shared + i / width;

    attnc_shared_args call = attnc_shared_defaults();
    call.tokens = call.requests = requests, call.pages = shared + requests;
    call.cu_q_lens = on_device(offsets), call.kv_lens = on_device(std::vector<int>(requests, 16 * width));
    call.block_table = on_device(table), call.table_stride = call.table_width = width;
    call.q = on_device(out), call.out = on_device(out), call.k_cache = on_device(values);
    std::fill(values.begin() + shared * page, values.end(), 0x3f80);
    call.v_cache = on_device(values);
    call.q_token_stride = call.out_token_stride = row, call.k_page_stride = call.v_page_stride = page;
    call.q_head_stride = call.out_head_stride = call.k_slot_stride = call.v_slot_stride = 64;
    call.k_head_stride = call.v_head_stride = 64;
    size_t bytes;
    if (attnc_shared_workspace_bytes(&call, &bytes)) return 1;
    call.workspace = on_device(std::vector<unsigned char>(bytes, 0xff));
    if (attnc_shared_plan(&call, nullptr)) return 1;
    int summary[13];
    cudaMemcpy(summary, call.workspace, sizeof summary, cudaMemcpyDeviceToHost);
    std::printf("%d segment", summary[12]);

    for (const int changed : {-1, 5}) {
        if (changed >= 0) table[changed * width + 3] = shared, call.block_table = on_device(table);
        if (attnc_shared_attention(&call, nullptr)) return 1;
        cudaMemcpy(out.data(), call.out, 2 * out.size(), cudaMemcpyDeviceToHost);
        int wrong = 0;
        for (int i = 0; i < requests * row; ++i) {
            const uint32_t bits = out[i] << 16;
            float got;
            std::memcpy(&got, &bits, sizeof got);
            wrong += !(std::fabs(got * width - (i / row == changed ? 2 : 1)) < 0.02f);
        }
        std::printf(", %d wrong", wrong);
    }
    std::printf("\n");
}
