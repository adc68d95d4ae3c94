// A trainer's use of the generated files: its own queue and device memory, and no attnc.
#include <cmath>
#include <cstdio>
#include <sycl/sycl.hpp>

#include "small.h"
#include "small_backward.h"

int main() {
    sycl::queue queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
    const auto make = [&](auto value, size_t count = 1) {
        auto* memory = sycl::malloc_shared<decltype(value)>(count, queue);
        std::fill_n(memory, count, value);
        return memory;
    };
    const auto rows = [&](float value, size_t count) { return attnc_rows{make(value, 8 * count), 8, 8}; };

    // One query of zeros weighs three keys and its sink alike. The cache has one more row.
    int* cu_q_lens = make(0, 2);
    cu_q_lens[1] = 1;
    attnc_small_backward_call call{};
    call.requests = call.tokens = 1, call.cache_rows = 4;
    call.cu_q_lens = cu_q_lens, call.kv_lens = make(3), call.kv_starts = make(0);
    call.k_scale = call.v_scale = {1, nullptr, 0};
    call.q = rows(0, 1), call.k_cache = rows(2, 4), call.v_cache = rows(1, 4);
    call.out = rows(0.75, 1), call.lse = make(std::log(4.0f)), call.d_out = rows(1, 1);
    call.d_q = rows(NAN, 1), call.d_k = rows(NAN, 4), call.d_v = rows(NAN, 4);
    call.d_in_sinks = make(NAN);
    const attnc_small_backward_inputs inputs{make(0.0f), 1, 1};

    size_t bytes;
    if (attnc_small_backward_scratch_bytes(&queue, &call, &inputs, &bytes)) return 1;
    if (attnc_small_backward(&queue, &call, &inputs, make('x', bytes))) return 1;
    queue.wait();
    const auto at = [](attnc_rows of, int row) { return static_cast<float*>(of.data)[8 * row]; };
    std::printf("%.3f %.3f %.3f ", at(call.d_q, 0), at(call.d_k, 0), *call.d_in_sinks);
    std::printf("%.3f %.3f\n", at(call.d_v, 2), at(call.d_v, 3));
    std::puts(attnc_small_backward(&queue, &call, &inputs, nullptr));
}
