// What g++ calls for `-fsanitize`. In a kernel, each ends the launch as a device's fault would.
#pragma once

#include "threads.h"

namespace emulator {

// Each report starts with this.
struct Place {
    const char* file;
    unsigned line;
};

inline void report(const void* data, const char* what) {
    static char text[512];
    const Place& place = *static_cast<const Place*>(data);
    snprintf(text, sizeof text, "%s at %s:%u", what, place.file, place.line);
    if (is_running) fail(text);
    puts(text);
    exit(1);
}

}  // namespace emulator

// Weak, as a program may have several sources.
#define HANDLER extern "C" __attribute__((weak)) void
HANDLER __ubsan_handle_type_mismatch_v1(void* data, void*) { emulator::report(data, "a misaligned address"); }
HANDLER __ubsan_handle_out_of_bounds(void* data, void*) { emulator::report(data, "an index outside its array"); }
HANDLER __ubsan_handle_shift_out_of_bounds(void* data, void*, void*) { emulator::report(data, "a shift by too many bits"); }
#undef HANDLER
