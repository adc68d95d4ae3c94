// A model of the part of joint_matrix that the kernels use, in plain arithmetic, so that the XMX
// body's layouts, strides and division of work can run on the CPU device. It says nothing about
// the hardware. With MODEL_UNPACKED it misreads its right operand, as a faulty driver might.
#ifdef __SYCL_DEVICE_ONLY__

namespace sycl {
inline namespace _V1 {
namespace ext::oneapi::experimental::matrix {

using sycl::sub_group;

enum class use { a, b, accumulator };
enum class layout { row_major, ext_intel_packed, dynamic };

template <class Group, class T, use Use, size_t ROWS, size_t COLUMNS, layout = layout::dynamic>
struct joint_matrix {
    const T* start;
    size_t stride;
};

template <class Group, size_t ROWS>
struct joint_matrix<Group, float, use::accumulator, ROWS, 16> {
    float at[ROWS];
};

template <size_t ROWS>
using accumulator = joint_matrix<sub_group, float, use::accumulator, ROWS, 16>;

// Not the lane's own number: which lane holds an element is not specified.
inline int column_of(sub_group lanes) { return 15 - lanes.get_local_linear_id(); }

template <size_t ROWS>
void joint_matrix_fill(sub_group, accumulator<ROWS>& c, float x) {
#pragma nounroll
    for (float& element : c.at) element = x;
}

template <class Matrix, class Pointer>
void joint_matrix_load(sub_group, Matrix& operand, Pointer start, size_t stride) {
    operand = {start.get(), stride};
}

template <size_t ROWS, class Pointer>
void joint_matrix_store(sub_group lanes, accumulator<ROWS>& c, Pointer to, size_t stride, layout) {
#pragma nounroll
    for (size_t row = 0; row < ROWS; ++row) to.get()[row * stride + column_of(lanes)] = c.at[row];
}

inline float widened(half x) { return x; }
inline float widened(bfloat16 x) { return bit_cast<float>(uint32_t(bit_cast<uint16_t>(x)) << 16); }

template <class T, size_t ROWS>
void joint_matrix_mad(
    sub_group lanes,
    accumulator<ROWS>& d,
    const joint_matrix<sub_group, T, use::a, ROWS, 16, layout::row_major>& a,
    const joint_matrix<sub_group, T, use::b, 16, 16, layout::ext_intel_packed>& b,
    const accumulator<ROWS>& c
) {
    // Rolled, or the CPU device takes most of a minute to compile a kernel.
#pragma nounroll
    for (size_t step = 0; step < ROWS * 16; ++step) {
        const size_t row = step / 16, depth = step % 16, column = column_of(lanes);
#ifdef MODEL_UNPACKED
        const T right = b.start[depth * 16 + column];
#else
        const T right = b.start[depth / 2 * b.stride + column * 2 + depth % 2];
#endif
        const float product = widened(a.start[row * a.stride + depth]) * widened(right);
        d.at[row] = (depth == 0 ? c : d).at[row] + product;
    }
}

}  // namespace ext::oneapi::experimental::matrix

namespace ext::intel::experimental::matrix {

template <size_t ROWS, class Visit>
void joint_matrix_apply(
    sycl::sub_group lanes, oneapi::experimental::matrix::accumulator<ROWS>& c, Visit visit
) {
    const size_t column = oneapi::experimental::matrix::column_of(lanes);
#pragma nounroll
    for (size_t row = 0; row < ROWS; ++row) visit(c.at[row], row, column);
}

}  // namespace ext::intel::experimental::matrix
}  // namespace _V1
}  // namespace sycl

#endif
