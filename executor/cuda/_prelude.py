"""The C++ that every kernel starts with. It includes no header, so a kernel compiles quickly."""

PRELUDE = r"""
#define INLINE __device__ __forceinline__
typedef long long i64;
typedef unsigned long long u64;

// Only a format: arithmetic is done in float, as NumPy does it.
struct half { unsigned short bits; };
INLINE float widen(half h) {
    float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h.bits)); return x;
}
INLINE half narrow(float x) {
    half h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(x)); return h;
}
INLINE half narrow(double x) {
    half h; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(h.bits) : "d"(x)); return h;
}

template <class F> struct complex { F re, im; };
#define COMPLEX(R, NAME) template <class F> INLINE R NAME(complex<F> a, complex<F> b)
COMPLEX(complex<F>, operator+) { return {a.re + b.re, a.im + b.im}; }
COMPLEX(complex<F>, operator-) { return {a.re - b.re, a.im - b.im}; }
COMPLEX(complex<F>, operator*) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
COMPLEX(complex<F>, operator/) {  // Smith's method, which does not overflow on the way
    if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.im)};
    if (fabs(b.re) >= fabs(b.im)) {
        F ratio = b.im / b.re, scale = 1 / (b.re + b.im * ratio);
        return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
    }
    F ratio = b.re / b.im, scale = 1 / (b.im + b.re * ratio);
    return {(a.re * ratio + a.im) * scale, (a.im * ratio - a.re) * scale};
}
COMPLEX(bool, operator==) { return a.re == b.re && a.im == b.im; }
COMPLEX(bool, operator!=) { return !(a == b); }
COMPLEX(bool, operator<) {
    return a.re == b.re ? a.im < b.im : a.re < b.re && a.im == a.im && b.im == b.im;
}
COMPLEX(bool, operator<=) { return a < b || a == b; }

template <class T> INLINE bool truth(T x) { return x != 0; }
template <class F> INLINE bool truth(complex<F> x) { return x.re != 0 || x.im != 0; }
template <class T> INLINE T greatest(T a, T b) { return a != a || b <= a ? a : b; }
template <class T> INLINE T least(T a, T b) { return a != a || a <= b ? a : b; }

// A negative float wraps into an unsigned type on the CPU, where the GPU would stop at 0.
template <class F> INLINE u64 whole(F x) { return x < 0 ? u64(i64(x)) : u64(x); }

template <class T> INLINE T floored_remainder(T rest, T b) {
    return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}
template <class F> INLINE F floored_quotient(F a, F b) {
    if (b == 0) return a / b;
    F rest = fmod(a, b), exact = (a - rest) / b;
    if (rest != 0 && (rest < 0) != (b < 0)) exact -= 1;
    if (exact == 0) return copysign(F(0), a / b);
    return exact - floor(exact) > F(0.5) ? floor(exact) + 1 : floor(exact);
}
INLINE u64 integer_power(u64 base, u64 exponent) {
    u64 result = 1;
    for (; exponent; exponent >>= 1, base *= base) if (exponent & 1) result *= base;
    return result;
}

template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };

// The first `count` of N elements, in one access if they are side by side and aligned.
template <int N, class T> INLINE Pack<T, N> load(const T* from, i64 step, int count) {
    if (step == 1 && count == N && u64(from) % sizeof(Pack<T, N>) == 0)
        return *(const Pack<T, N>*)from;
    Pack<T, N> pack;
    #pragma unroll
    for (int k = 0; k < N; k++) pack.at[k] = from[k < count ? k * step : 0];
    return pack;
}
template <int N, class T> INLINE void store(T* to, i64 step, int count, Pack<T, N> pack) {
    if (step == 1 && count == N && u64(to) % sizeof(pack) == 0) { *(Pack<T, N>*)to = pack; return; }
    #pragma unroll
    for (int k = 0; k < N; k++) if (k < count) to[k * step] = pack.at[k];
}

// One value for all elements: in memory, or else in the launch's own words.
template <class T> INLINE T scalar(i64 address, i64 low, i64 high) {
    union { i64 words[2]; T value; } given = {{low, high}};
    return address ? *(const T*)address : given.value;
}
"""
