"""What the kernel IR has and CUDA C++ lacks. A module takes only the parts that it mentions.

NVRTC comes with no headers, so nothing here needs one.
"""

import re

from ..kernel.operators import DROPPED

_PARTS = {
    "index_t": "typedef long long index_t;",
    "word_t": "typedef unsigned long long word_t;",
    "EACH": '#define EACH(count) _Pragma("unroll") for (int s = 0; s < count; ++s)',
    "DEVICE": "#define DEVICE __device__ __forceinline__",
    # Signed overflow is undefined in C++, and NVRTC does fold `x + 1 > x` to true.
    "plus": "DEVICE index_t plus(index_t a, index_t b) { return (word_t)a + b; }",
    "minus": "DEVICE index_t minus(index_t a, index_t b) { return (word_t)a - b; }",
    "times": "DEVICE index_t times(index_t a, index_t b) { return (word_t)a * b; }",
    "least": "template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }",
    "greatest": "template <class T> DEVICE T greatest(T a, T b) { return a < b ? b : a; }",
    "as_bits": """
DEVICE int as_bits(float x) { return __float_as_uint(x); }
DEVICE index_t as_bits(double x) { return __double_as_longlong(x); }""",
    "from_bits": """
DEVICE float from_bits(int bits) { return __uint_as_float(bits); }
DEVICE double from_bits(index_t bits) { return __longlong_as_double(bits); }""",
    "to_odd": f"""
// Rounded so that it goes on through a float to the nearest half.
DEVICE double to_odd(double x) {{
  index_t bits = as_bits(x), low = {DROPPED}LL;
  return from_bits((bits | ((bits & low) + low)) & ~low);
}}""",
    "saturated": """
template <class R, class T> DEVICE T saturated(R x, T low, T high) {
  return x != x ? T(0) : x <= (R)low ? low : x >= (R)high ? high : (T)x;
}""",
    "floor_div": """
DEVICE index_t floor_div(index_t a, index_t b) { return a < 0 ? ~(~a / b) : a / b; }""",
    "floor_mod": """
DEVICE index_t floor_mod(index_t a, index_t b) { return a - floor_div(a, b) * b; }""",
    "lowest_bit": """
DEVICE index_t lowest_bit(index_t word) { return word ? __ffsll(word) - 1 : 64; }""",
    "complex_t": """
template <class R> struct complex_t {
  R re, im;
  DEVICE complex_t operator+(complex_t z) const { return {re + z.re, im + z.im}; }
  DEVICE complex_t operator-(complex_t z) const { return {re - z.re, im - z.im}; }
  DEVICE complex_t operator*(complex_t z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
  template <class S> DEVICE complex_t<S> as() const { return {(S)re, (S)im}; }
  DEVICE bool nonzero() const { return re != 0 || im != 0; }
};""",
    "from_parts": """
template <class R> DEVICE complex_t<R> from_parts(R re, R im) { return {re, im}; }""",
    "half_t": """
struct half_t { unsigned short bits; };
#ifdef __CUDACC_RTC__
DEVICE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
DEVICE float widen(half_t x) { return half_to_float(x.bits); }
DEVICE half_t to_half_t(float x) { return {float_to_half(x)}; }""",
    "bfloat_t": """
struct bfloat_t { unsigned short bits; };
DEVICE float widen(bfloat_t x) { return __uint_as_float((unsigned)x.bits << 16); }
DEVICE bfloat_t to_bfloat_t(float x) {
  unsigned bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}""",
    "run_t": """
// Neighbours that one instruction moves, if they are all wanted and aligned.
template <class T, int W> struct alignas(sizeof(T) * W) run_t { T item[W]; };
template <class T, int W> DEVICE bool is_run(const T* first, const bool (&on)[W]) {
  bool whole = (unsigned long long)first % sizeof(run_t<T, W>) == 0;
  EACH(W) whole &= on[s];
  return whole;
}""",
    "load_run": """
template <class T, int W> DEVICE void load_run(T (&to)[W], const T* first, const bool (&on)[W]) {
  if (is_run(first, on)) {
    run_t<T, W> run = *(const run_t<T, W>*)first;
    EACH(W) to[s] = run.item[s];
  } else {
    EACH(W) to[s] = on[s] ? first[s] : T();
  }
}""",
    "store_run": """
template <class T, int W>
DEVICE void store_run(const T (&from)[W], T* first, const bool (&on)[W]) {
  if (is_run(first, on)) {
    run_t<T, W> run;
    EACH(W) run.item[s] = from[s];
    *(run_t<T, W>*)first = run;
  } else {
    EACH(W) if (on[s]) first[s] = from[s];
  }
}""",
    "from_lane": """
// Groups in one warp go their own ways, so each names only its own lanes.
template <int G> DEVICE unsigned group_mask() {
  return 0xffffffffu >> (32 - G) << (threadIdx.x % 32 / G * G);
}
template <int G, class T> DEVICE T from_lane(T value, int lane) {
  union { T value; unsigned word[(sizeof(T) + 3) / 4]; } parts = {value};
  EACH((int)(sizeof(T) + 3) / 4)
    parts.word[s] = __shfl_sync(group_mask<G>(), parts.word[s], lane, G);
  return parts.value;
}""",
    "group_sum": """
template <int G, class T> DEVICE T group_sum(T value) {
  constexpr int WARP = G < 32 ? G : 32;
  for (int apart = WARP / 2; apart; apart /= 2)
    value = T(value + from_lane<WARP>(value, threadIdx.x % WARP ^ apart));
  if constexpr (G > 32) {
    __shared__ T sums[G / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    value = T();
    EACH(G / 32) value = T(value + sums[s]);
  }
  return value;
}""",
    "group_scan": """
template <int G, class T> DEVICE T group_scan(T value) {
  int lane = threadIdx.x % G;
  for (int apart = 1; apart < G; apart *= 2) {
    T other = from_lane<G>(value, (lane + G - apart) % G);
    if (lane >= apart) value = T(value + other);
  }
  return value;
}""",
    "votes": """
template <int G> DEVICE unsigned votes(bool on) {
  return __ballot_sync(group_mask<G>(), on) & group_mask<G>();
}""",
    "lanes_on": """
template <int G> DEVICE index_t lanes_on(bool on) { return __popc(votes<G>(on)); }""",
    "lanes_before": """
template <int G> DEVICE index_t lanes_before(bool on) {
  return __popc(votes<G>(on) & ((1u << threadIdx.x % 32) - 1));
}""",
    "atomic_add": """
template <class T> DEVICE void atomic_add(T* place, T value) {
  if constexpr (sizeof(T) == 8) {
    atomicAdd((unsigned long long*)place, (unsigned long long)value);
  } else if constexpr (sizeof(T) == 4) {
    atomicAdd((unsigned*)place, (unsigned)value);
  } else {  // swap the word around it
    int byte = (unsigned long long)place % 4;
    unsigned *word = (unsigned*)((char*)place - byte), field = (1u << 8 * sizeof(T)) - 1;
    for (unsigned seen = 0, expected = 1; seen != expected;) {
      expected = seen;
      unsigned sum = (unsigned)T(T(seen >> 8 * byte & field) + value) & field;
      seen = atomicCAS(word, seen, (seen & ~(field << 8 * byte)) | sum << 8 * byte);
    }
  }
}
DEVICE void atomic_add(float* place, float value) { atomicAdd(place, value); }
DEVICE void atomic_add(double* place, double value) { atomicAdd(place, value); }
template <class R> DEVICE void atomic_add(complex_t<R>* place, complex_t<R> value) {
  atomicAdd(&place->re, value.re);
  atomicAdd(&place->im, value.im);
}""",
    "segmented_add": """
// Neighbouring lanes with one index are summed first, so that each such segment costs one atomic.
template <int G, class T> DEVICE void segmented_add(T* base, index_t index, T value, bool on) {
  int lane = threadIdx.x % G;
  index_t key = on ? index : -(1LL << 62), before = from_lane<G>(key, (lane + G - 1) % G);
  bool head = lane == 0 || before != key;
  unsigned later = votes<G>(head) >> threadIdx.x % 32 >> 1;
  int length = later ? __ffsll(later) : G - lane;
  for (int apart = 1; apart < G; apart *= 2) {
    T other = from_lane<G>(value, (lane + apart) % G);
    if (apart < length) value = T(value + other);
  }
  if (head && on) atomic_add(base + index, value);
}""",
    "tile_lane": """
// Which element of a tile 128 wide a thread holds in a slot: the tensor cores' own layout, in
// pieces of 16 by 8, with 32 columns to a warp.
DEVICE int tile_row(int slot, unsigned thread = threadIdx.x) {
  return slot / 16 * 16 + slot % 4 / 2 * 8 + thread % 32 / 4;
}
DEVICE int tile_column(int slot, unsigned thread = threadIdx.x) {
  return thread / 32 % 4 * 32 + slot % 16 / 4 * 8 + thread % 4 * 2 + slot % 2;
}
DEVICE int tile_lane(int slot, unsigned thread) {
  return tile_row(slot, thread) * 128 | tile_column(slot, thread);
}
// Hidden from the compiler, which would work out every slot's address ahead of the loops, and then
// run out of registers to keep them in.
DEVICE unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}""",
    "tile_product": """
#ifdef __CUDACC_RTC__
#define MMA(name, type) \\
  DEVICE void name(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { \\
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \\
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \\
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \\
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \\
  }
MMA(mma_half, "f16")
MMA(mma_bfloat, "bf16")
#endif
DEVICE void mma(half_t, float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  mma_half(d, a, b);
}
DEVICE void mma(bfloat_t, float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  mma_bfloat(d, a, b);
}

template <class T> struct tile_t {
  const T* corner;
  index_t row_stride, column_stride, rows, columns;
};

// Rows in shared memory are 16 bytes longer than they need be, which puts them in different banks.
template <class T, int ROWS, int COLUMNS> struct alignas(16) staged_t {
  static constexpr int W = 16 / sizeof(T);
  T at[ROWS][COLUMNS + W];
  DEVICE void fill(tile_t<T> tile, int top, int left) {
    for (int n = threadIdx.x * W; n < ROWS * COLUMNS; n += 128 * W) {
      int row = top + n / COLUMNS, column = left + n % COLUMNS;
      const T* first = tile.corner + row * tile.row_stride + column * tile.column_stride;
      bool on[W];
      run_t<T, W> run;
      EACH(W) on[s] = row < tile.rows && column + s < tile.columns;
      if (tile.column_stride == 1) load_run(run.item, first, on);
      else EACH(W) run.item[s] = on[s] ? first[s * tile.column_stride] : T();
      *(run_t<T, W>*)&at[n / COLUMNS][n % COLUMNS] = run;
    }
  }
};
template <class T>
DEVICE unsigned pair(T low, T high) { return low.bits | (unsigned)high.bits << 16; }

template <int DEPTH, class T, int HEIGHT>
DEVICE void tile_product(float (&sum)[HEIGHT], tile_t<T> left, tile_t<T> right) {
  constexpr int STEP = DEPTH % 32 ? 16 : 32;
  __shared__ staged_t<T, HEIGHT, STEP> a;
  __shared__ staged_t<T, STEP, 128> b;
  for (int near = 0; near < DEPTH; near += STEP) {
    __syncthreads();
    a.fill(left, 0, near);
    b.fill(right, near, 0);
    __syncthreads();
    if constexpr (sizeof(T) == 4) {
      _Pragma("unroll 2") for (int k = 0; k < STEP; ++k)
        EACH(HEIGHT) sum[s] = fmaf(a.at[tile_row(s)][k], b.at[k][tile_column(s)], sum[s]);
    } else {
      _Pragma("unroll") for (int step = 0; step < STEP; step += 16)
      _Pragma("unroll") for (int piece = 0; piece < HEIGHT; piece += 4) {
        int k = step + threadIdx.x % 4 * 2, row = tile_row(piece);
        int column = tile_column(piece) / 8 * 8 + threadIdx.x % 32 / 4;
        unsigned rows[4], columns[2];
        float part[4];
        EACH(4) {
          run_t<T, 2> two = *(const run_t<T, 2>*)&a.at[row + s % 2 * 8][k + s / 2 * 8];
          rows[s] = pair(two.item[0], two.item[1]);
        }
        EACH(2) columns[s] = pair(b.at[k + s * 8][column], b.at[k + s * 8 + 1][column]);
        EACH(4) part[s] = sum[piece + s];
        mma(T(), part, rows, columns);
        EACH(4) sum[piece + s] = part[s];
      }
    }
  }
}""",
}
# Names that a part defines besides its own.
_ALSO = {"is_run": "run_t", "tile_row": "tile_lane", "group_mask": "from_lane"}
_ALSO |= {"to_half_t": "half_t", "to_bfloat_t": "bfloat_t"}


def prelude(code: str) -> str:
    """The parts that `code` needs, each after those that it needs in turn."""
    needed: list[str] = []
    for name, part in reversed(_PARTS.items()):
        if name in {_ALSO.get(word, word) for word in re.findall(r"\w+", code)}:
            needed.append(part)
            code += part
    return "\n".join(reversed(needed))
