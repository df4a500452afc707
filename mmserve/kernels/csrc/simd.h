// Float arithmetic on one register of 4, 8 or 16 lanes. No lane's result depends on which lane it
// is, and the build turns off contraction, so the only fused operations are those written as `fma`.
//
// Every build must give the same bits. So the kernels use only operations that IEEE 754 defines
// exactly, and no approximate reciprocals. They avoid libm, which picks its code by the processor,
// except for logf: each variant of glibc's gives the same result for every float.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __AVX2__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own header
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
// For a function whose loop needs every register, and would spill some if it were inlined.
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

// The namespace is unnamed so that the linker never merges the code of two instruction sets.
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;  // NEON's sizes, since ARM depends most on this build
#endif
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

template <uint32_t... kIds>
constexpr Bits lanes_of(std::integer_sequence<uint32_t, kIds...>) {
  return Bits{kIds...};
}
constexpr Bits kLaneIds = lanes_of(std::make_integer_sequence<uint32_t, kLanes>{});
constexpr float kRounder = 12582912.0f;  // adding 1.5 * 2**23 leaves an integer in the low bits

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <typename To, typename From>
INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

INLINE Vec splat(float x) { return x - Vec{}; }  // adding would lose the sign of -0

template <typename V = Vec>
INLINE V load(const void* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

INLINE void store(float* target, Vec v) { std::memcpy(target, &v, sizeof v); }

// A row's last elements take the vector path too: scalar code would round them differently.
template <typename V = Vec, typename T>
INLINE V load_up_to(const T* source, int64_t count, T filler = 0) {
  if (count >= kLanes) return load<V>(source);
  Ints fillers = Ints{} + bit_cast<int32_t>(filler);
#if defined(__AVX512F__)
  return bit_cast<V>(_mm512_mask_loadu_epi32(bit_cast<__m512i>(fillers), (1 << count) - 1, source));
#else
  std::memcpy(&fillers, source, 4 * count);
  return bit_cast<V>(fillers);
#endif
}

INLINE void store_up_to(float* target, int64_t count, Vec v) {
  if (count >= kLanes) return store(target, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1 << count) - 1, v);
#else
  Vec copy = v;  // so that v itself may stay in a register
  std::memcpy(target, &copy, 4 * count);
#endif
}

INLINE void copy_scaled(const float* x, float factor, float* out, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store_up_to(out + i, count - i, load_up_to(x + i, count - i) * factor);
}

#if defined(__x86_64__) && !defined(__AVX2__)
// a + b, where an inexact sum is rounded to the neighbour whose last bit is 1. Unlike a sum that is
// rounded to nearest, that can then be rounded to a float with no second error.
INLINE double add_rounding_to_odd(double a, double b) {
  double sum = a + b, b_part = sum - a;
  double error = (a - (sum - b_part)) + (b - b_part);  // exact, or NaN if the sum is not finite
  uint64_t bits = bit_cast<uint64_t>(sum);
  if ((error > 0 || error < 0) && bits % 2 == 0) bits += (error > 0) == (sum > 0) ? 1 : -1;
  return bit_cast<double>(bits);
}

NOINLINE __attribute__((cold)) Vec careful_fma(Vec a, Vec b, Vec c) {
  for (int i = 0; i < kLanes; ++i) c[i] = add_rounding_to_odd(double{a[i]} * b[i], c[i]);
  return c;
}

// SSE2 has no fused multiply-add. The product of two floats is exact in a double, so only the sum
// is rounded twice. That matters only if the double lands exactly halfway between two floats.
INLINE Vec emulated_fma(Vec a, Vec b, Vec c) {
  auto in_doubles = [](Vec a, Vec b, Vec c) {
    return _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
  };
  __m128d low = in_doubles(a, b, c);
  __m128d high = in_doubles(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c));
  Ints low_words = bit_cast<Ints>(_mm_shuffle_ps(bit_cast<Vec>(low), bit_cast<Vec>(high), 0x88));
  Ints high_words = bit_cast<Ints>(_mm_shuffle_ps(bit_cast<Vec>(low), bit_cast<Vec>(high), 0xdd));
  // A float drops the last 29 bits of a double, or more if it is subnormal: below 2**-126.
  Ints is_halfway = (low_words & 0x1fffffff) == 0x10000000, magnitude = high_words & 0x7fffffff;
  Ints is_subnormal = (magnitude > 0) & (magnitude < (1023 - 126) << 20);
  if (_mm_movemask_ps(bit_cast<Vec>(is_halfway | is_subnormal))) return careful_fma(a, b, c);
  return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
}
#endif

// a * b + c, rounded once.
INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#elif defined(__x86_64__)
  return emulated_fma(a, b, c);
#else
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#endif
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bit_cast<Vec>(mask));
#elif defined(__aarch64__)
  return vmaxvq_u32(bit_cast<uint32x4_t>(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE Vec select(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }

INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec abs(Vec v) { return bit_cast<Vec>(bit_cast<Bits>(v) & 0x7fffffff); }

INLINE Vec sqrt(Vec v) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
#endif
}

// Lane i gets lane i ^ distance.
INLINE Vec swap_lanes(Vec v, uint32_t distance) {
#ifdef __clang__
  Vec swapped;
  for (int i = 0; i < kLanes; ++i) swapped[i] = v[i ^ distance];
  return swapped;
#else
  return __builtin_shuffle(v, kLaneIds ^ distance);
#endif
}

INLINE float max_lane(Vec v) {
  UNROLLED for (int distance = kLanes / 2; distance; distance /= 2)
    v = max(v, swap_lanes(v, distance));
  return v[0];
}

// Adds up a row in 16 partial sums, with element i in sum i % 16. The order of the additions is
// then the same for every vector width.
class RowSum {
 public:
  INLINE void add(Vec v) { replace_first(parts_[0] + v); }
  INLINE void add_square(Vec v) { replace_first(fma(v, v, parts_[0])); }

  // Adds sums i and i + 8, then i and i + 4, and so on. Rotating `parts_` keeps those pairs.
  INLINE float total() const {
    Vec v = parts_[0];
    if constexpr (kParts > 1) v += parts_[kParts / 2];
    if constexpr (kParts > 2) v += parts_[1] + parts_[kParts - 1];
    UNROLLED for (int distance = kLanes / 2; distance; distance /= 2) v += swap_lanes(v, distance);
    return v[0];
  }

 private:
  INLINE void replace_first(Vec sums) {
    UNROLLED for (int i = 1; i < kParts; ++i) parts_[i - 1] = parts_[i];
    parts_[kParts - 1] = sums;
  }
  static constexpr int kParts = 16 / kLanes;
  Vec parts_[kParts] = {};  // rotated by each addition, so the next one goes to parts_[0]
};

// The largest element, ignoring NaN.
INLINE float row_max(const float* row, int64_t width) {
  Vec best = splat(-kInfinity), other = best;  // two independent maxima hide the latency
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes)
    best = max(load(row + i), best), other = max(load(row + i + kLanes), other);
  for (; i < width; i += kLanes) best = max(load_up_to(row + i, width - i, -kInfinity), best);
  return max_lane(max(best, other));
}

// ln 2 in two parts, the first short enough that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// exp(x) for x <= 88, within two units in the last place. It is exactly 0 below -87.
INLINE Vec exp_up_to_88(Vec x) {
  Vec shifted = fma(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Vec series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLLED for (float term : kTerms) series = fma(series, r, splat(term));
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-87.0f), _CMP_NLT_UQ), series, n);
#else
  Vec power_of_two = bit_cast<Vec>((bit_cast<Bits>(shifted) + 127) << 23);
  return select(x < -87.0f, splat(0), series * power_of_two);
#endif
}

INLINE Vec exp(Vec x) { return exp_up_to_88(select(x > 88.0f, splat(88.0f), x)); }

// For positive normal numbers: log(m * 2**n) = 2 atanh((m - 1) / (m + 1)) + n ln 2, m near 1.
INLINE Vec log(Vec x) {
  Ints exponent = (bit_cast<Ints>(x) - 0x3f3504f3) >> 23;  // the constant is sqrt(1/2)
  Vec m = bit_cast<Vec>(bit_cast<Bits>(x) - (bit_cast<Bits>(exponent) << 23));
  Vec n = __builtin_convertvector(exponent, Vec), s = (m - 1.0f) / (m + 1.0f);
  Vec series = splat(2.0f / 9);
  constexpr float kTerms[] = {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
  UNROLLED for (float term : kTerms) series = fma(series, s * s, splat(term));
  return fma(n, splat(kLn2High), fma(n, splat(kLn2Low), series * s));
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

}  // namespace
