// An engine's use of the generated files: its own queue and device memory, and no attnc.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <sycl/sycl.hpp>

#include "gpt_oss_local.h"
#include "shared_ops.h"

static void check(const char* message) {
    if (message) {
        std::puts(message);
        std::exit(1);
    }
}

static uint16_t bf16(float x) { return sycl::bit_cast<uint32_t>(x) >> 16; }

int main() {
    sycl::queue queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
    const auto make = [&](size_t count, auto value) {
        auto* memory = sycl::malloc_shared<decltype(value(0))>(count, queue);
        for (size_t i = 0; i < count; ++i) memory[i] = value(i);
        return memory;
    };
    const auto zero = [](int) { return bf16(0); };
    const auto counting = [](int i) { return i; };

    const int keys = 150, row = 8 * 64;
    const attnc_scale one{1, nullptr, 0};
    const attnc_cache k_cache{make(160 * row, zero), 10, 16 * row, row, 64};
    const attnc_cache v_cache{make(160 * row, zero), 10, 16 * row, row, 64};
    const attnc_rows k{make(keys * row, zero), row, 64};
    const attnc_rows v{make(keys * row, [](int i) { return bf16(i / row); }), row, 64};
    const attnc_new_tokens rows{keys, make(keys, counting), 4, 1, k, k_cache, one, v, v_cache, one};
    check(attnc_gpt_oss_local_append(&queue, &rows));

    const float* sinks = make(64, [](int) { return std::log(128.0f); });
    const attnc_gpt_oss_local_inputs inputs{sinks, 64, 1};
    attnc_state halves[2];
    attnc_batch batch{1, 1, make(2, counting), make(1, [](int) { return keys; }), nullptr, 0, 0};
    size_t bytes;
    for (int half = 0; half < 2; ++half) {
        batch.key_range = make(2, [&](int end) { return 86 * (half + end); });
        check(attnc_gpt_oss_local_plan_bytes(&queue, &batch, &bytes));
        void* plan = sycl::malloc_device(bytes, queue);
        check(attnc_gpt_oss_local_plan(&queue, &batch, &inputs, plan));
        const attnc_rows q{make(64 * 64, zero), 64 * 64, 64}, out{make(64 * 64, zero), 64 * 64, 64};
        float* lse = make(64, [](int) { return 0.0f; });
        const int* table = make(10, counting);
        const attnc_call call{q, k_cache, v_cache, one, one, table, 10, 10, nullptr, out, lse};
        check(attnc_gpt_oss_local_attention(&queue, &batch, &call, &inputs, plan));
        halves[half] = {out, lse, 1, 1};
    }
    // In place, with no merged lse.
    const attnc_merge merge{ATTNC_BF16, 64, 1, 64, halves[0], halves[1], {halves[0].out}};
    check(attnc_merge_states(&queue, &merge));
    queue.wait();

    const uint32_t last = static_cast<uint16_t*>(halves[0].out.data)[64 * 64 - 1];
    const float masses[] = {std::exp(halves[0].lse[63]), std::exp(halves[1].lse[63])};
    std::printf("%.2f %.1f %.1f\n", sycl::bit_cast<float>(last << 16), masses[0], masses[1]);

    sycl::queue unordered(sycl::cpu_selector_v);
    std::puts(attnc_gpt_oss_local_plan_bytes(&unordered, &batch, &bytes));
    std::puts(attnc_merge_states(nullptr, &merge));
}
