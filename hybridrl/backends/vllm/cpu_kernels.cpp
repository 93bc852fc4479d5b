// Float32 kernels for decoding on a CPU with AVX2. cpu_kernels.py compiles and calls them.
// No row's result depends on the other rows, or on the number of threads.

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>

#define UNROLLED _Pragma("GCC unroll 8")

namespace {

using std::min;
using Vector = __m256;
constexpr long LANES = 8;

Vector load(const float* from) { return _mm256_loadu_ps(from); }
Vector repeat(float value) { return _mm256_set1_ps(value); }
void store(float* to, Vector value) { _mm256_storeu_ps(to, value); }
void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
long ceil_div(long a, long b) { return (a + b - 1) / b; }
auto scratch(long floats) { return std::unique_ptr<Vector[]>(new Vector[ceil_div(floats, LANES)]); }
float sum_of(Vector x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }

// Loads the first `count` values, and gives the other lanes -inf, whose exponential is zero.
Vector load_first(const float* from, long count) {
  if (count >= LANES) return load(from);
  Vector x = repeat(-INFINITY);
  for (long i = 0; i < count; i++) x[i] = from[i];
  return x;
}

void store_first(float* to, Vector x, long count) {
  if (count >= LANES) return store(to, x);
  for (long i = 0; i < count; i++) to[i] = x[i];
}

float max_of(const float* x, long count) {
  Vector most = repeat(-INFINITY);
  for (long i = 0; i < count; i += LANES) most = _mm256_max_ps(most, load_first(x + i, count - i));
  float result = most[0];
  for (long i = 1; i < LANES; i++) result = std::max(result, most[i]);
  return result;
}

// Computes exp(x) for x <= 0 with Cephes' polynomial, and 0 where it would be subnormal.
Vector exp_of(Vector x) {
  Vector n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vector p = (1.9875691500e-4f * r + 1.3981999507e-3f) * r + 8.3334519073e-3f;
  p = ((p * r + 4.1665795894e-2f) * r + 1.6666665459e-1f) * r + 0.5f;
  Vector power = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(n + 127.0f), 23));
  Vector tiny = _mm256_cmp_ps(x, repeat(-87.0f), _CMP_LT_OQ);
  return _mm256_andnot_ps(tiny, (p * (r * r) + r + 1.0f) * power);
}

// Writes the transpose of a matrix of [rows, columns].
void transpose(const float* from, long from_stride, float* to, long to_stride, long rows,
               long columns) {
  for (long r = 0; r < rows; r += LANES) {
    for (long c = 0; c < columns; c += LANES) {
      const float* in = from + r * from_stride + c;
      float* out = to + c * to_stride + r;
      if (r + LANES > rows || c + LANES > columns) {
        for (long i = 0; i < min(LANES, rows - r); i++)
          for (long j = 0; j < min(LANES, columns - c); j++)
            out[j * to_stride + i] = in[i * from_stride + j];
        continue;
      }
      UNROLLED for (long half = 0; half < LANES; half += 4) {
        Vector x[4];
        UNROLLED for (long i = 0; i < 4; i++)
          x[i] = _mm256_loadu2_m128(in + (i + 4) * from_stride + half, in + i * from_stride + half);
        Vector a = _mm256_unpacklo_ps(x[0], x[1]), b = _mm256_unpacklo_ps(x[2], x[3]);
        Vector d = _mm256_unpackhi_ps(x[0], x[1]), e = _mm256_unpackhi_ps(x[2], x[3]);
        store(out + (half + 0) * to_stride, _mm256_shuffle_ps(a, b, 0x44));
        store(out + (half + 1) * to_stride, _mm256_shuffle_ps(a, b, 0xee));
        store(out + (half + 2) * to_stride, _mm256_shuffle_ps(d, e, 0x44));
        store(out + (half + 3) * to_stride, _mm256_shuffle_ps(d, e, 0xee));
      }
    }
  }
}

constexpr long STRIP = 6, PANEL = 2 * LANES;  // Features by tokens, whose sums fill the registers.
constexpr long FEATURES = 8 * STRIP, TOKENS = 4 * PANEL;  // What is finished before it is written.

// Multiplies a strip of weights by a panel of [depth, PANEL], while it fetches the next strip.
template <int VECTORS>
void multiply_strip(const float* const* weights, const float* panel, long depth, float* out,
                    const char* ahead, long ahead_step) {
  Vector sums[STRIP][VECTORS] = {};
  auto add = [&](long k) __attribute__((always_inline)) {
    UNROLLED for (int r = 0; r < STRIP; r++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        sums[r][v] += repeat(weights[r][k]) * load(panel + k * PANEL + v * LANES);
  };
  for (long k = 0; k < depth; k += 2, ahead += ahead_step) {
    prefetch(ahead);
    add(k);
    add(k + 1);
  }
  UNROLLED for (int r = 0; r < STRIP; r++)
    UNROLLED for (int v = 0; v < VECTORS; v++) store(out + r * TOKENS + v * LANES, sums[r][v]);
}

constexpr long BLOCK = 4 * LANES;  // The tokens in a block of the KV cache.
constexpr long TILE = 8;           // The tokens that take turns at a block while it is near.

// Adds a [ROWS, depth] times b [depth, BLOCK] to c, or overwrites c, while it fetches from `ahead`.
template <int ROWS, bool ADD>
void multiply_block(const float* a, long a_stride, const float* b, long b_stride, long depth,
                    float* c, long c_stride, const float* ahead) {
  Vector sums[ROWS][4] = {};
  for (long k = 0; k < depth; k++) {
    prefetch(ahead + k * b_stride);
    prefetch(ahead + k * b_stride + 2 * LANES);
    UNROLLED for (int v = 0; v < 4; v++) {
      Vector column = load(b + k * b_stride + v * LANES);
      asm("" : "+x"(column));  // Keeps the compiler from loading it again for each row.
      UNROLLED for (int r = 0; r < ROWS; r++) sums[r][v] += repeat(a[r * a_stride + k]) * column;
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++)
    UNROLLED for (int v = 0; v < 4; v++) {
      float* to = c + r * c_stride + v * LANES;
      store(to, ADD ? load(to) + sums[r][v] : sums[r][v]);
    }
}

template <bool ADD>
void multiply_rows(long rows, const float* a, long a_stride, const float* b, long b_stride,
                   long depth, float* c, long c_stride, const float* ahead) {
  for (; rows > 0; rows -= 3, a += 3 * a_stride, c += 3 * c_stride) {
    auto multiply = rows > 2    ? multiply_block<3, ADD>
                    : rows == 2 ? multiply_block<2, ADD>
                                : multiply_block<1, ADD>;
    multiply(a, a_stride, b, b_stride, depth, c, c_stride, ahead);
  }
}

// Turns scores into exp(scale * (score - max)), and returns their sum. The row has room to spare.
float exponentiate(float* scores, long count, float scale) {
  std::fill(scores + count, scores + ceil_div(count, LANES) * LANES, -INFINITY);
  count = ceil_div(count, LANES) * LANES;
  float most = max_of(scores, count);
  Vector total = {};
  for (long i = 0; i < count; i += LANES) {
    Vector weights = exp_of((load(scores + i) - most) * scale);
    store(scores + i, weights);
    total += weights;
  }
  return sum_of(total);
}

}  // namespace

// Computes out [tokens, features] = x [tokens, depth] times the transpose of weight, for an even
// depth. It packs x, which is small, and reads the weights once, as they lie, ahead of their use.
extern "C" void linear(const float* x, const float* weight, float* out, long tokens, long features,
                       long depth, long threads) {
#pragma omp parallel num_threads(threads)
  {
    long share = ceil_div(features, omp_get_num_threads() * STRIP) * STRIP;
    long begin = omp_get_thread_num() * share, end = min(features, begin + share);
    auto memory = scratch(TOKENS * depth);
    float* packed = reinterpret_cast<float*>(memory.get());
    alignas(64) float sums[FEATURES * TOKENS];
    for (long token = 0; token < tokens && begin < end; token += TOKENS) {
      long count = min(TOKENS, tokens - token), panels = ceil_div(count, PANEL);
      if (count % LANES) std::fill_n(packed + (panels - 1) * PANEL * depth, PANEL * depth, 0.0f);
      for (long t = 0; t < count; t += PANEL)
        transpose(x + (token + t) * depth, depth, packed + t * depth, PANEL, min(PANEL, count - t),
                  depth);
      long step = 2 * STRIP * sizeof(float) / panels;
      for (long first = begin; first < end; first += FEATURES) {
        long last = min(end, first + FEATURES);
        for (long feature = first; feature < last; feature += STRIP) {
          const float* rows[STRIP];
          for (long r = 0; r < STRIP; r++) rows[r] = weight + min(feature + r, end - 1) * depth;
          auto ahead = reinterpret_cast<const char*>(rows[STRIP - 1] + depth);
          for (long t = 0; t < count; t += PANEL, ahead += step * depth / 2) {
            auto multiply = count - t > LANES ? multiply_strip<2> : multiply_strip<1>;
            multiply(rows, packed + t * depth, depth, sums + (feature - first) * TOKENS + t, ahead,
                     step);
          }
        }
        transpose(sums, TOKENS, out + token * features + first, features, last - first, count);
      }
    }
  }
}

// Computes out [rows, width] = silu(gate) * up from x [rows, 2 * width], which holds gate and up.
extern "C" void silu_and_mul(const float* x, float* out, long rows, long width, long threads) {
#pragma omp parallel for num_threads(threads)
  for (long row = 0; row < rows; row++) {
    const float *gates = x + 2 * row * width, *ups = gates + width;
    for (long i = 0; i < width; i += LANES) {
      Vector gate = load_first(gates + i, width - i), small = exp_of(gate < 0 ? gate : -gate);
      Vector sigmoid = (gate < 0 ? small : repeat(1)) / (1 + small);
      Vector up = load_first(ups + i, width - i);
      store_first(out + row * width + i, gate * sigmoid * up, width - i);
    }
  }
}

// Computes causal attention for query [tokens, kv_heads, group, size] over vLLM's cache, in which
// a block holds, for each head, keys as [size, BLOCK] and then values as [BLOCK, size].
// A token sees the last `window` tokens, itself included, or all if that is not positive.
// Neighbouring tokens go through their blocks in step, so a prompt that they share is fetched once.
extern "C" void attention(const float* query, const float* cache, float* out, const int32_t* starts,
                          const int32_t* lengths, const int32_t* tables, long query_stride,
                          long block_stride, long table_stride, long sequences, long kv_heads,
                          long group, long size, long window, float scale, long threads) {
  long tokens = starts[sequences], longest = *std::max_element(lengths, lengths + sequences);
  long width = ceil_div(longest, BLOCK) * BLOCK + 2 * LANES, tiles = ceil_div(tokens, TILE);
#pragma omp parallel num_threads(threads)
  {
    auto memory = scratch(TILE * group * (width + 1));
    float *scores = reinterpret_cast<float*>(memory.get()), *totals = scores + TILE * group * width;
#pragma omp for schedule(dynamic)
    for (long task = 0; task < kv_heads * tiles; task++) {
      long head = task / tiles, first = task % tiles * TILE, count = min(TILE, tokens - first);
      long hidden[TILE], seen[TILE], most = 0, sequence = 0;
      const int32_t* table[TILE];
      for (long t = 0; t < count; t++) {
        while (starts[sequence + 1] <= first + t) sequence++;
        seen[t] = lengths[sequence] - (starts[sequence + 1] - 1 - first - t);
        hidden[t] = window > 0 ? std::max(0L, seen[t] - window) : 0;
        table[t] = tables + sequence * table_stride;
        most = std::max(most, seen[t]);
      }
      auto sees = [&](long t, long at) { return at + BLOCK > hidden[t] && at < seen[t]; };
      auto keys = [&](long t, long at) {
        long block = table[t][min(at, seen[t] - 1) / BLOCK];
        return cache + block * block_stride + head * 2 * BLOCK * size;
      };
      auto next_keys = [&](long t, long at) {
        return t + 1 < count ? keys(t + 1, at) : keys(0, at + BLOCK);
      };
      auto result = [&](long t) { return out + ((first + t) * kv_heads + head) * group * size; };

      for (long at = 0; at < most; at += BLOCK)
        for (long t = 0; t < count; t++)
          if (sees(t, at))
            multiply_rows<false>(group, query + (first + t) * query_stride + head * group * size,
                                 size, keys(t, at), BLOCK, size, scores + t * group * width + at,
                                 width, next_keys(t, at));
      for (long row = 0; row < count * group; row++) {
        long t = row / group, begin = hidden[t] / BLOCK * BLOCK;
        std::fill_n(scores + row * width + begin, hidden[t] - begin, -INFINITY);
        totals[row] = exponentiate(scores + row * width + begin, seen[t] - begin, scale);
      }
      for (long t = 0; t < count; t++) std::fill_n(result(t), group * size, 0.0f);
      for (long at = 0; at < most; at += BLOCK)
        for (long t = 0; t < count; t++)
          for (long part = 0; part < size && sees(t, at); part += BLOCK)
            multiply_rows<true>(group, scores + t * group * width + at, width,
                                keys(t, at) + BLOCK * size + part, size, min(BLOCK, seen[t] - at),
                                result(t) + part, size, next_keys(t, at) + BLOCK * size + part);
      for (long row = 0; row < count * group; row++) {
        float* sums = result(row / group) + row % group * size;
        for (long i = 0; i < size; i += LANES) store(sums + i, load(sums + i) / totals[row]);
      }
    }
  }
}

// Turns logits [rows, words] into log-probabilities, and finds for each row the first word at
// which the cumulative probability is above the row's number in `uniform`.
extern "C" void sample(float* logits, const double* uniform, int64_t* drawn, long rows, long words,
                       long threads) {
  constexpr long RUN = 16 * LANES;
  long runs = ceil_div(words, RUN);
#pragma omp parallel for num_threads(threads)
  for (long row = 0; row < rows; row++) {
    float *x = logits + row * words, most = max_of(x, words);
    auto weights = [&](long at) { return exp_of(load_first(x + at, words - at) - most); };
    auto before = std::make_unique<double[]>(runs + 1);
    for (long run = 0; run < runs; run++) {
      Vector sums = {};
      for (long at = run * RUN; at < min(words, (run + 1) * RUN); at += LANES) sums += weights(at);
      before[run + 1] = before[run] + sum_of(sums);
    }
    double level = uniform[row] * before[runs];
    long run = std::upper_bound(&before[1], &before[runs], level) - &before[1];
    double cumulative = before[run];
    drawn[row] = 0;
    // If rounding leaves the run's sum short of the level, its last possible word is drawn.
    for (long at = run * RUN; at < min(words, (run + 1) * RUN) && cumulative <= level; at++) {
      float weight = exp_of(repeat(x[at] - most))[0];
      cumulative += weight;
      if (weight > 0) drawn[row] = at;
    }
    float log_total = std::log(before[runs]);
#pragma omp simd
    for (long at = 0; at < words; at++) x[at] = x[at] - most - log_total;
  }
}
