// The complex types and their arithmetic. A real operand stays real, which takes half the operations and keeps an
// infinite part from making the other one NaN.
#pragma once

#include "common/platform.cuh"

namespace prims {

template <class T>
struct alignas(2 * sizeof(T)) Complex {
    T re, im;

    Complex() = default;
    PRIMS_INLINE constexpr Complex(T re, T im = 0) : re(re), im(im) {}

    friend PRIMS_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
    friend PRIMS_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
    friend PRIMS_INLINE Complex operator*(Complex a, T b) { return {a.re * b, a.im * b}; }
    friend PRIMS_INLINE Complex operator*(T a, Complex b) { return b * a; }
    friend PRIMS_INLINE Complex operator*(Complex a, Complex b) {
        return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }

    // Smith's method: the square of the divisor would overflow long before the quotient does.
    friend PRIMS_INLINE Complex operator/(Complex a, Complex b) {
        if (b == 0) return {a.re / T(0), a.im / T(0)};
        if ((b.re < 0 ? -b.re : b.re) < (b.im < 0 ? -b.im : b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
        const T ratio = b.im / b.re, divisor = b.re + b.im * ratio;
        return {(a.re + a.im * ratio) / divisor, (a.im - a.re * ratio) / divisor};
    }

    friend PRIMS_INLINE bool operator==(Complex a, Complex b) { return (a.re == b.re) & (a.im == b.im); }
    friend PRIMS_INLINE bool operator!=(Complex a, Complex b) { return !(a == b); }
    PRIMS_INLINE Complex& operator+=(Complex other) { return *this = *this + other; }
};

using c64 = Complex<float>;
using c128 = Complex<double>;

template <class T> constexpr bool kIsComplex = is_same<T, c64> || is_same<T, c128>;

// The type of a complex number's two parts. Any other type is its own.
template <class T> using Component = conditional<is_same<T, c64>, float, conditional<is_same<T, c128>, double, T>>;

template <class T>
PRIMS_INLINE T conjugate(T x) {
    if constexpr (kIsComplex<T>) return {x.re, -x.im};
    else return x;
}

// acc += a * b, in one FMA for each real product. The operators would round a complex product before they add it.
template <class Acc, class A, class B>
PRIMS_INLINE void mac(Acc& acc, A a, B b) {
    if constexpr (kIsComplex<A> && kIsComplex<B>) {
        acc.re += a.re * b.re, acc.im += a.im * b.re;
        acc.re -= a.im * b.im, acc.im += a.re * b.im;
    } else {
        acc += a * b;
    }
}

}  // namespace prims
