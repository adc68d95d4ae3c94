// Second bodies for templates/cuda/parts/instructions, after the PTX manual. What is asynchronous on
// a device is late here: a copy lands, and a product is made, only when something waits for it.
// This is included within the kernels' namespace. F16_OPERANDS says which 16 bits they multiply.

using emulator::exchange, emulator::fail;

inline void await_previous_kernel() {}
inline void prefetch(const void*) {}
inline void prefetch_near(const void*) {}
inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float widen_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 round_to_f16(float low, float high) {
    const auto bits = [](float x) -> u32 { return __builtin_bit_cast(unsigned short, _Float16(x)); };
    return bits(low) | bits(high) << 16;
}

inline u32 round_to_bf16(float low, float high) {
    const auto bits = [](float x) -> u32 {
        const u32 all = __float_as_uint(x);
        return x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    };
    return bits(low) | bits(high) << 16;
}

inline float operand(unsigned short bits) { return F16_OPERANDS ? widen_f16(bits) : __uint_as_float(u32(bits) << 16); }

inline u32 multiply_pairs(u32 a, u32 b) {
    return (F16_OPERANDS ? round_to_f16 : round_to_bf16)(operand(a) * operand(b), operand(a >> 16) * operand(b >> 16));
}

inline u32 add_pairs(u32 a, u32 b) {
    return (F16_OPERANDS ? round_to_f16 : round_to_bf16)(operand(a) + operand(b), operand(a >> 16) + operand(b >> 16));
}

inline u32 mask_and_flip(u32 x, u32 mask, u32 flips) { return (x & mask) ^ flips; }

inline u32 pick_bytes(u32 low, u32 high, u32 choices) {
    u32 word = __byte_perm(low, high, choices);
    for (int n = 0; n < 4; ++n)
        if (choices >> 4 * n & 8) word = word >> 8 * n & 0x80 ? word | 0xffu << 8 * n : word & ~(0xffu << 8 * n);
    return word;
}

inline u32 e4m3_to_f16_pair(u32 codes, bool upper) {
    const auto real = [](u32 code) {
        const float size = (code & 0x7f) == 0x7f ? NAN : __uint_as_float((code & 0x7f) << 20) * 0x1p120f;
        return code & 0x80 ? -size : size;
    };
    return round_to_f16(real(codes >> 16 * upper), real(codes >> 16 * upper + 8));
}

// ---- Shared memory and copies.

inline unsigned char* global_at(i64 address) { return reinterpret_cast<unsigned char*>(address); }
inline unsigned char* shared_memory() { return emulator::shared; }
inline u32 address(const void* at) { return static_cast<const unsigned char*>(at) - emulator::shared; }

template <class T>
T* shared_at(u32 at) {
    if (at + sizeof(T) > emulator::shared_bytes || at % alignof(T)) fail("a bad address in shared memory");
    return reinterpret_cast<T*>(emulator::shared + at);
}

struct alignas(16) Chunk { unsigned short at[8]; };

// A phase ends when no arrival is pending, and no chunk of a box.
struct Phases { u32 count : 8, pending : 8, chunks : 16, ended; };

inline void settle(Phases& phases) {
    if (phases.pending == 0 && phases.chunks == 0) phases.pending = phases.count, ++phases.ended;
}

inline void arrive(u32 barrier) {
    Phases& phases = *shared_at<Phases>(barrier);
    if (phases.pending-- == 0) fail("too many arrivals at a barrier");
    settle(phases);
}

// One thread's copies, the ends of their groups and the arrivals that follow them, in order.
struct Flight {
    enum Kind { COPY, COPY_WORD, COMMIT, ARRIVAL };
    struct Event { Kind kind; u32 at; const void* from; };
    static constexpr u32 ROOM = 2048;
    Event events[ROOM];
    u32 landed, issued, groups, arrivals;

    void add(Event event) {
        if (issued - landed == ROOM) fail("too many copies in flight");
        events[issued++ % ROOM] = event;
        groups += event.kind == COMMIT, arrivals += event.kind == ARRIVAL;
    }

    Kind land() {
        const Event event = events[landed++ % ROOM];
        if (event.kind == COPY) *shared_at<Chunk>(event.at) = event.from ? *static_cast<const Chunk*>(event.from) : Chunk{};
        if (event.kind == COPY_WORD) *shared_at<u32>(event.at) = event.from ? *static_cast<const u32*>(event.from) : 0;
        if (event.kind == ARRIVAL) --arrivals, arrive(event.at);
        groups -= event.kind == COMMIT;
        return event.kind;
    }
};

inline Flight flights[emulator::MOST_THREADS];

// A box on its way.
struct Boxed { u32 to, barrier; const emulator::Map* map; int channel, slot, head, page; };

inline Boxed boxed[4096];
inline u32 boxes_landed, boxes_issued;

inline void land(const Boxed& box) {
    const emulator::Map& map = *box.map;
    for (int i = 0; i < 8 * map.rows; ++i) {
        const i64 at[] = {box.channel + i % 8 * 8, box.slot + i / 8, box.head, box.page};
        const char* from = map.start + 2 * at[0];
        bool inside = true;
        for (int axis = 0; axis < 4; ++axis) inside &= 0 <= at[axis] && at[axis] < map.sizes[axis];
        for (int axis = 1; axis < 4; ++axis) from += at[axis] * map.strides[axis - 1];
        const u32 to = box.to + 16 * i;
        *shared_at<Chunk>(to ^ (to >> 7 & 7) << 4) = inside ? *reinterpret_cast<const Chunk*>(from) : Chunk{};
    }
    Phases& phases = *shared_at<Phases>(box.barrier);
    if (phases.chunks < 8 * map.rows) fail("a box that was not expected");
    phases.chunks -= 8 * map.rows;
    settle(phases);
}

inline void copy_async(u32 to, const void* from, bool live) {
    if (live && i64(from) % 16) fail("a misaligned copy");
    memset(shared_at<Chunk>(to), 0xff, 16);
    flights[threadIdx.x].add({Flight::COPY, to, live ? from : nullptr});
}

inline i64 eviction(bool) { return 0; }
inline void copy_async(u32 to, const void* from, bool live, i64) { copy_async(to, from, live); }
inline void expect_bytes(u32 barrier, u32 bytes) { shared_at<Phases>(barrier)->chunks += bytes / 16; }
inline void prefetch_map(const void*) {}

inline void copy_box(u32 to, const void* map, int channel, int slot, int head, int page, u32 barrier, i64) {
    const auto* described = static_cast<const emulator::Map*>(map);
    if (i64(map) % 64 || to % 1024 || !described->rows) fail("a misaligned box, or no map");
    for (int i = 0; i < 8 * described->rows; ++i) memset(shared_at<Chunk>(to + 16 * i), 0xff, 16);
    boxed[boxes_issued++ % 4096] = {to, barrier, described, channel, slot, head, page};
}

inline void copy_word_async(u32 to, const void* from, bool live) {
    if (live && i64(from) % 4) fail("a misaligned copy");
    *shared_at<u32>(to) = ~0u;
    flights[threadIdx.x].add({Flight::COPY_WORD, to, live ? from : nullptr});
}

inline void commit_copies() { flights[threadIdx.x].add({Flight::COMMIT}); }

template <int PENDING>
void await_copies() {
    while (flights[threadIdx.x].groups > PENDING) flights[threadIdx.x].land();
}

inline void arrive_when_copied(u32 barrier) {
    flights[threadIdx.x].add({Flight::ARRIVAL, barrier});
    emulator::deliver = [] {
        bool any = boxes_landed != boxes_issued;
        if (any) land(boxed[boxes_landed++ % 4096]);
        for (u32 n = 0; n < blockDim.x; ++n)
            if (flights[n].arrivals)
                for (any = true; flights[n].land() != Flight::ARRIVAL;) {}
        return any;
    };
}

inline void store_shared(u32 to, const u32 (&x)[4]) { memcpy(shared_at<Chunk>(to), x, 16); }

template <class T> T* settled(T* global) { return global; }

template <int WORDS>
void store_words(void* global, const u32 (&x)[WORDS]) {
    if (size_t(global) % sizeof(x)) fail("a store that is not aligned");
    memcpy(global, x, sizeof(x));
}

// ---- The backward pass.

inline i64 load_fresh(const i64* at) { return *at; }
inline i64 load_acquiring(const i64* at) { return *at; }
inline void store_releasing(i64* at, i64 x) { *at = x; }
inline void rest() { fail("a wait for a block, though all earlier ones have ended"); }

inline void add_four(float* at, float a, float b, float c, float d) {
    if (i64(at) % 16) fail("a misaligned addition");
    at[0] += a, at[1] += b, at[2] += c, at[3] += d;
}

struct Bulk { float* to; u32 from, bytes; };

inline Bulk bulks[emulator::MOST_THREADS];

inline void add_bulk(float* to, u32 from, u32 bytes) {
    if (i64(to) % 16 || bytes % 16 || bulks[threadIdx.x].bytes) fail("a misaligned addition, or one that was never awaited");
    bulks[threadIdx.x] = {to, from, bytes};
}

template <bool>
void await_bulk() {
    Bulk& own = bulks[threadIdx.x];
    for (; own.bytes; own.bytes -= 4) own.to[own.bytes / 4 - 1] += *shared_at<float>(own.from + own.bytes - 4);
}

inline void store_matrices(u32 to, const u32 (&x)[4]) {
    const auto rows = exchange(to);
    for (int n = 0; n < 4; ++n) *shared_at<u32>(rows[8 * n + threadIdx.x % 32 / 4] + threadIdx.x % 4 * 4) = x[n];
}

// ---- Products across a warp.

// Lanes 8n to 8n + 7 name the rows of matrix n.
template <bool TRANSPOSED>
__attribute__((noinline)) void load_four(u32 (&x)[4], u32 from) {
    const auto rows = exchange(*shared_at<Chunk>(from));
    const int major = threadIdx.x % 32 / 4, minor = threadIdx.x % 4 * 2;
    for (int n = 0; n < 4; ++n) {
        const auto at = [&](int i) -> u32 { return TRANSPOSED ? rows[8 * n + minor + i].at[major] : rows[8 * n + major].at[minor + i]; };
        x[n] = at(0) | at(1) << 16;
    }
}

inline void load_matrices(u32 (&x)[4], u32 from) { load_four<false>(x, from); }
inline void load_transposed(u32 (&x)[4], u32 from) { load_four<true>(x, from); }

struct Fragments { unsigned short a[4][2], b[2][2]; };

// The two rows of a left operand that this lane's results need.
inline void gather_rows(emulator::Lanes<Fragments> lanes, float (&rows)[2][16]) {
    for (int half = 0; half < 2; ++half)
        for (int k = 0; k < 16; ++k) rows[half][k] = operand(lanes[threadIdx.x % 32 / 4 * 4 + k % 8 / 2].a[half + k / 8 * 2][k % 2]);
}

inline emulator::Lanes<Fragments> share(const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 words[] = {a[0], a[1], a[2], a[3], b0, b1};
    return exchange(__builtin_bit_cast(Fragments, words));
}

__attribute__((noinline)) inline void multiply(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
    const auto lanes = share(a, b0, b1);
    float rows[2][16];
    gather_rows(lanes, rows);
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k) d[i] += rows[i / 2][k] * operand(lanes[(threadIdx.x % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8][k % 2]);
}

// ---- Hopper.

#if HOPPER

inline void init_barrier(u32 barrier, int count) { *shared_at<Phases>(barrier) = {u32(count), u32(count), 0, 0}; }

inline void await_phase(u32 barrier, u32 parity) {
    const Phases& phases = *shared_at<Phases>(barrier);
    while (phases.ended % 2 == parity) emulator::sleep_while(phases.ended, phases.ended);
#if PREFIXES
    if (!__all_sync(0xffffffff, __shfl_sync(0xffffffff, barrier * 2 + parity, 0) == barrier * 2 + parity)) fail("lanes await different phases");
#endif
}

inline u32 count_between_accesses(u32* counter, u32 most) { return atomicInc(counter, most); }
inline void add_after_stores(u32* counter, u32 x) { atomicAdd(counter, x); }
inline u32 await_change(const u32* counter, u32 seen) { return emulator::sleep_while(*counter, seen), *counter; }
inline void meet(int name, int threads) { emulator::come(emulator::named[name], threads); }
inline void signal(int name, int threads) { __syncwarp(), emulator::come(emulator::named[name], threads, false), __syncwarp(); }
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}
template <class T> void pin(T&) {}
inline void show_stores_to_products() {}
inline void begin_products() { __syncwarp(); }

// Both take a descriptor's low word: an address and a distance between panels, in units of 16 bytes.
inline float swizzled_element(u32 at) { return operand(*shared_at<unsigned short>(at ^ (at >> 7 & 7) << 4)); }

inline float by_depth(u32 descriptor, int row, int k) {
    return swizzled_element((descriptor & 0x3fff) * 16 + row / 8 * 1024 + row % 8 * 128 + k * 2);
}

inline float by_column(u32 descriptor, int column, int k) {
    return swizzled_element((descriptor & 0x3fff) * 16 + column / 64 * (descriptor >> 16) * 16 + column % 64 * 2 + k / 8 * 1024 + k % 8 * 128);
}

inline float code_value(unsigned char code) {
    if ((code & 0x7f) == 0x7f) return NAN;
    return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
}

inline u32 round_to_e4m3(float a, float b, float c, float d) {
    const auto code = [](float x) -> u32 {
        const float size = fminf(fabsf(x), 448.0f), step = exp2f(ilogbf(fmaxf(size, 0x1p-6f)) - 3);
        return x != x ? 0x7f : (__float_as_uint(x) >> 24 & 0x80) | __float_as_uint(rintf(size / step) * step * 0x1p-120f) >> 20;
    };
    return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
}

inline void read_codes(u32 descriptor, int row, float (&x)[32]) {
    static const auto values = [] {
        struct { float at[256]; } all;
        for (int code = 0; code < 256; ++code) all.at[code] = code_value(code);
        return all;
    }();
    for (int k = 0; k < 32; k += 16) {
        const u32 at = (descriptor & 0x3fff) * 16 + row * 128 + k;
        const auto* codes = reinterpret_cast<const unsigned char*>(shared_at<Chunk>(at ^ (at >> 7 & 7) << 4));
        for (int n = 0; n < 16; ++n) x[k + n] = values.at[codes[n]];
    }
}

// Terms of e4m3 are cut to the 14 bits of the largest, the old sum among them, and so is the new sum.
inline float short_sum(float sum, const float (&a)[32], const float (&b)[32]) {
    u32 most = __float_as_uint(sum) & 0x7f800000;
    for (int k = 0; k < 32; ++k) most = max(most, __float_as_uint(a[k] * b[k]) & 0x7f800000);
    if (most == 0 || most == 0x7f800000) return most ? NAN : 0.0f;
    const float per_unit = 0x1p13f / __uint_as_float(most);
    int units = sum * per_unit;
    for (int k = 0; k < 32; ++k) units += int(a[k] * b[k] * per_unit);
    return __uint_as_float(__float_as_uint(units / per_unit) & ~0x3ff);
}

struct Product {
    float* d;
    int count;
    u32 a, b, group;
    bool add, in_registers, a_flipped, b_flipped;
    float rows[2][16];
    bool of_codes;
    float code_rows[2][32];

    void make_of_codes(int row) {
        for (int half = 0; half < 2 && !in_registers; ++half) read_codes(a, row + half * 8, code_rows[half]);
        for (int i = 0; i < count; i += 1 + i % 2 * 2) {
            float column[32];
            read_codes(b, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, column);
            for (int half = 0; half < 2; ++half) d[i + 2 * half] = short_sum(add ? d[i + 2 * half] : 0.0f, code_rows[half], column);
        }
    }

    void make() {
        const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
        if (of_codes) return make_of_codes(row);
        for (int i = 0; i < 32 && !in_registers; ++i) rows[i / 16][i % 16] = (a_flipped ? by_column : by_depth)(a, row + i / 16 * 8, i % 16);
        for (int i = 0; i < count; i += 1 + i % 2 * 2) {
            const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (!add) d[i] = d[i + 2] = 0.0f;
            for (int k = 0; k < 16; ++k) {
                const float x = b_flipped ? by_column(b, column, k) : by_depth(b, column, k);
                d[i] += rows[0][k] * x, d[i + 2] += rows[1][k] * x;
            }
        }
    }
};

struct Products { Product waiting[64]; u32 made, issued, groups; };

inline Products products[emulator::MOST_THREADS];

inline Product& issue(float* d, int count, u32 a, u32 b, bool add, bool in_registers, bool a_flipped, bool b_flipped) {
    Products& own = products[threadIdx.x];
    return own.waiting[own.issued++ % 64] = {d, count, a, b, own.groups, add, in_registers, a_flipped, b_flipped};
}

template <bool A_FLIPPED = false, bool B_FLIPPED = false, int N>
void multiply_async(float (&d)[N], u32 a, u32 b, bool add) { issue(d, N, a, b, add, false, A_FLIPPED, B_FLIPPED); }

template <bool B_FLIPPED = true, int N>
void multiply_async(float (&d)[N], const u32 (&a)[4], u32 b) { gather_rows(share(a, 0, 0), issue(d, N, 0, b, true, true, false, B_FLIPPED).rows); }

inline void issue_codes(float* d, int count, u32 a, u32 b, bool add) { issue(d, count, a, b, add, false, false, false).of_codes = true; }

inline void issue_codes(float* d, int count, const u32 (&a)[4], u32 b, bool add) {
    const auto lanes = share(a, 0, 0);
    Product& product = issue(d, count, 0, b, add, true, false, false);
    product.of_codes = true;
    for (int half = 0; half < 2; ++half)
        for (int k = 0; k < 32; ++k)
            product.code_rows[half][k] = code_value(lanes[threadIdx.x % 32 / 4 * 4 + k % 16 / 4].a[half + k / 16 * 2][k % 4 / 2] >> k % 2 * 8);
}

template <int N, class Left>
void multiply_codes(float (&d)[N], const Left& a, u32 b) { issue_codes(d, N, a, b, false); }

template <int N, class Left>
void add_product_of_codes(float (&d)[N], const Left& a, u32 b) { issue_codes(d, N, a, b, true); }

inline void commit_products() { ++products[threadIdx.x].groups; }

template <int PENDING>
void await_products() {
    Products& own = products[threadIdx.x];
    while (own.made != own.issued && own.waiting[own.made % 64].group + PENDING < own.groups) own.waiting[own.made++ % 64].make();
    __syncwarp();
}

#endif
