// The float types that weights and the KV cache are stored in. They are read and written a line at
// a time, which is one row of a panel: 16 columns at one depth. See panel.h.
#pragma once

#include "simd.h"

namespace {

constexpr int kPanelWidth = 16;
constexpr int kLineVectors = kPanelWidth / kLanes;

// Numbered as in native.py. The last two are in integers.h.
enum StorageType : int64_t { kFloat32, kBFloat16, kFloat16, kInt16, kInt8 };

struct Floating {
  using Sum = Vec;
  static INLINE Vec multiply_add(Vec x, Vec line, Vec sum) { return fma(x, line, sum); }
};

// Each storage type converts a line to and from floats. place(c) is column c's index in a line.
struct Float32 : Floating {
  float value;
  static INLINE int place(int column) { return column; }
  static INLINE void read(const Float32* line, Vec* out) {
    UNROLLED for (int i = 0; i < kLineVectors; ++i) out[i] = load(line + i * kLanes);
  }
  static INLINE void write(Float32* line, const float* x) {
    for (int i = 0; i < kPanelWidth; i += kLanes) store(&line[i].value, load(x + i));
  }
};

// Columns i and i + 8 share a 32-bit word, so that widening takes one shift and one mask.
struct BFloat16 : Floating {
  uint16_t bits;
  static INLINE int place(int column) { return column % 8 * 2 + column / 8; }
  static INLINE void read(const BFloat16* line, Vec* out) {
#ifdef __AVX512F__
    // Both halves get the whole line, and one shuffle of bytes does the shift and the mask.
    Bits words = {0, 4, 8, 12, 0, 4, 8, 12, 2, 6, 10, 14, 2, 6, 10, 14};
    __m512i order = bit_cast<__m512i>(words * 0x01010000 + 0x01008080);
    out[0] = bit_cast<Vec>(_mm512_shuffle_epi8(_mm512_broadcast_i64x4(load<__m256i>(line)), order));
#else
    UNROLLED for (int i = 0; i < kLineVectors / 2; ++i) {
      Bits words = load<Bits>(line + 2 * i * kLanes);
      out[i] = bit_cast<Vec>(words << 16);
      out[i + kLineVectors / 2] = bit_cast<Vec>(words & 0xffff0000u);
    }
#endif
  }
  static INLINE void write(BFloat16* line, const float* x) {
    for (int column = 0; column < kPanelWidth; ++column) {
      uint32_t word = bit_cast<uint32_t>(x[column]);
      uint32_t rounded = word + 0x7fff + (word >> 16 & 1);  // to nearest, ties to even
      line[place(column)].bits = x[column] == x[column] ? rounded >> 16 : 0x7fc0;
    }
  }
};

struct Float16 : Floating {
  uint16_t bits;
  static INLINE int place(int column) { return column; }
  static INLINE Vec widen(const Float16* halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load<__m256i>(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(halves));
#elif defined(__aarch64__)
    return vcvt_f32_f16(load<float16x4_t>(halves));
#else
    Bits h = {};
    for (int i = 0; i < kLanes; ++i) h[i] = halves[i].bits;
    Vec magnitude = bit_cast<Vec>((h & 0x7fff) << 13) * 0x1p112f;  // moves the exponent's bias
    Bits not_finite = bit_cast<Bits>(magnitude >= 65536.0f) & 0x7f800000;
    return bit_cast<Vec>(bit_cast<Bits>(magnitude) | not_finite | (h & 0x8000) << 16);
#endif
  }
  static INLINE void read(const Float16* line, Vec* out) {
    UNROLLED for (int i = 0; i < kLineVectors; ++i) out[i] = widen(line + i * kLanes);
  }
  static INLINE void narrow(Vec v, Float16* halves) {
    v = select(v > 65504.0f, splat(65504.0f), select(v < -65504.0f, splat(-65504.0f), v));
#if defined(__AVX512F__)
    _mm256_storeu_epi16(halves, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(halves),
                     _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    vst1_u16(&halves->bits, vreinterpret_u16_f16(vcvt_f16_f32(v)));
#else
    for (int i = 0; i < kLanes; ++i) {
      float magnitude = std::fabs(v[i]);
      int exponent = std::max(std::ilogb(magnitude), -14), bits = 0x7e00;
      if (v[i] == v[i])
        bits = ((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent));
      halves[i].bits = bits | std::signbit(v[i]) << 15;
    }
#endif
  }
  static INLINE void write(Float16* line, const float* x) {
    for (int i = 0; i < kPanelWidth; i += kLanes) narrow(load(x + i), line + i);
  }
};

}  // namespace
