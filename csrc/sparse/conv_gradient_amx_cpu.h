// A bfloat16 weight gradient's products with AMX. See "Products on the CPU" in docs/kernels.md.
#pragma once

#include "sparse/conv_amx_cpu.h"
#include "sparse/conv_gradient_cpu.h"

#ifdef GK_AMX
namespace gridkit {

// Exchanges the rows and columns of 16 by 16 lanes. A round interleaves rows r and r + 8, which
// moves one of the four bits of each lane's row number into its column number.
GK_SHARED_FN void transpose(__m512i (&rows)[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  GK_UNROLL
  for (int round = 0; round < 4; ++round) {
    __m512i mixed[16];
    GK_UNROLL
    for (int r = 0; r < 8; ++r) {
      mixed[2 * r] = _mm512_permutex2var_epi32(rows[r], low, rows[r + 8]);
      mixed[2 * r + 1] = _mm512_permutex2var_epi32(rows[r], high, rows[r + 8]);
    }
    GK_UNROLL
    for (int r = 0; r < 16; ++r) rows[r] = mixed[r];
  }
}

// Sums a piece of a weight gradient, as the transposed features times the output's gradient. A term
// holds two of the piece's pairs.
class AmxProducts {
 public:
  static constexpr int kPairs = kLongestPiece;

  explicit AmxProducts(Channels channels)
      : channels_(channels),
        blocks_(channels.out),
        x_(scratch<float>(ceil_div(channels.in, kSide) * kSide * kMostTerms)) {}

  void sum(const Piece<BFloat16>& piece, const Piece<BFloat16>& next) const {
    const int terms = int(ceil_div(piece.pairs, 2 * kSide)) * kSide;
    copy_features(piece, next, terms);
    const amx::Registers registers;
    for (int block = 0; block < blocks_.count(); ++block) {
      blocks_.with_vectors(block, [&](auto vectors) {
        sum_block<decltype(vectors)::value>(registers, piece, next, terms, block);
      });
    }
  }

 private:
  static constexpr int kSide = amx::kSide, kMostTerms = kPairs / 2;

  // A bit for each of the 16 channels from `first` on that exists.
  static __mmask16 present(int first, int channels) {
    return __mmask16((1u << smaller(kSide, channels - first)) - 1);
  }

  // One term of 16 channels. What lies past the last pair or the last channel is zero.
  static GK_SHARED_FN __m512i term_of(const BFloat16* const* rows, int pairs, int term, int first,
                                      __mmask16 channels) {
    const auto values = [&](int p) {
      if (p >= pairs) return _mm512_setzero_si512();
      return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(channels, rows[p] + first));
    };
    return _mm512_or_si512(values(2 * term), _mm512_slli_epi32(values(2 * term + 1), 16));
  }

  void copy_features(const Piece<BFloat16>& piece, const Piece<BFloat16>& next, int terms) const {
    for (int first_term = 0; first_term < terms; first_term += kSide) {
      for (int c = 0; c < channels_.in; c += kSide) {
        const __mmask16 channels = present(c, channels_.in);
        __m512i square[kSide];
        GK_UNROLL
        for (int t = 0; t < kSide; ++t) {
          square[t] = term_of(piece.x, piece.pairs, first_term + t, c, channels);
          // A cache line spans two values of c, so they take turns on a term's two coming rows.
          const int coming = 2 * (first_term + t) + c / kSide % 2;
          if (coming < next.pairs) __builtin_prefetch(next.x[coming] + c, 0, 2);
        }
        transpose(square);
        float* to = x_.get() + int64_t(c) * kMostTerms + first_term;
        GK_UNROLL
        for (int r = 0; r < kSide; ++r) _mm512_store_si512(to + r * kMostTerms, square[r]);
      }
    }
  }

  template <int V>
  void sum_block(const amx::Registers& registers, const Piece<BFloat16>& piece,
                 const Piece<BFloat16>& next, int terms, int block) const {
    constexpr int kWidth = V * kSide;
    const int first = blocks_.begin(block), in = channels_.in;
    const int64_t stride = channels_.all_out();
    __mmask16 channels[V];
    for (int v = 0; v < V; ++v) channels[v] = present(first + v * kSide, channels_.out);

    alignas(64) float g[kMostTerms * kWidth], products[2][kSide * kWidth];
    for (int term = 0; term < terms; ++term) {
      GK_UNROLL
      for (int v = 0; v < V; ++v) {
        _mm512_store_si512(g + term * kWidth + v * kSide,
                           term_of(piece.g, piece.pairs, term, first + v * kSide, channels[v]));
        const int coming = 2 * term + v % 2;
        if (coming < next.pairs) __builtin_prefetch(next.g[coming] + first + v * kSide, 0, 2);
      }
    }

    // As in multiply_amx, a batch's products are added while the next batch is multiplied.
    const auto add = [&](int batch) {
      const float* from = products[batch % 2];
      for (int c = batch * kSide; c < smaller(in, (batch + 1) * kSide); ++c) {
        float* to = piece.out + c * stride + first;
        if (c + 2 * kSide < in) prefetch_row(to + 2 * kSide * stride, kWidth);
        GK_UNROLL
        for (int v = 0; v < V; ++v, to += kSide, from += kSide) {
          const __m512 sum = _mm512_maskz_loadu_ps(channels[v], to) + _mm512_load_ps(from);
          _mm512_mask_storeu_ps(to, channels[v], sum);
        }
      }
    };
    const int batches = int(ceil_div(in, kSide));
    for (int batch = 0; batch < batches; ++batch) {
      const float* x = x_.get() + int64_t(batch) * kSide * kMostTerms;
      registers.multiply<V>(x, kMostTerms, g, kWidth, terms, products[batch % 2]);
      if (batch > 0) add(batch - 1);
    }
    add(batches - 1);
  }

  Channels channels_;
  ColumnBlocks<float> blocks_;
  decltype(scratch<float>(0)) x_;
};

}  // namespace gridkit
#endif
