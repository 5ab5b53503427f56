// The part of CUDA C++ that generated kernels use, for g++. Threads are run by scheduler.cpp.
// No standard header is included, since parsing one takes longer than building a kernel.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One section holds all shared memory, so that it can be spoiled before each block.
#define __shared__ static __attribute__((used, section("block_shared")))
// CUDA accepts alignas after __shared__, where standard C++ does not.
#define alignas(n) __attribute__((aligned(n)))

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(int line = __builtin_LINE());
unsigned __ballot_sync(unsigned mask, int predicate);
unsigned __shfl_sync(unsigned mask, unsigned value, int lane, int width = 32);
unsigned __shfl_xor_sync(unsigned mask, unsigned value, int bits, int width = 32);
unsigned __shfl_up_sync(unsigned mask, unsigned value, unsigned delta, int width = 32);
unsigned __shfl_down_sync(unsigned mask, unsigned value, unsigned delta, int width = 32);
// CUDA has overloads for other types, so converting them to unsigned would differ from it.
template <class T> T __shfl_sync(unsigned, T, int, int = 32) = delete;
template <class T> T __shfl_xor_sync(unsigned, T, int, int = 32) = delete;
template <class T> T __shfl_up_sync(unsigned, T, unsigned, int = 32) = delete;
template <class T> T __shfl_down_sync(unsigned, T, unsigned, int = 32) = delete;

float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);
void mma_half(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]);
void mma_bfloat(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]);

#define LIBM(name, OF) \
  extern "C" float name##f(OF(float)); extern "C" double name(OF(double));
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
LIBM(fabs, ONE) LIBM(sqrt, ONE) LIBM(cbrt, ONE) LIBM(erf, ONE)
LIBM(floor, ONE) LIBM(ceil, ONE) LIBM(trunc, ONE) LIBM(rint, ONE)
LIBM(exp, ONE) LIBM(exp2, ONE) LIBM(expm1, ONE)
LIBM(log, ONE) LIBM(log2, ONE) LIBM(log10, ONE) LIBM(log1p, ONE)
LIBM(sin, ONE) LIBM(cos, ONE) LIBM(tan, ONE)
LIBM(sinh, ONE) LIBM(cosh, ONE) LIBM(tanh, ONE)
LIBM(asin, ONE) LIBM(acos, ONE) LIBM(atan, ONE)
LIBM(asinh, ONE) LIBM(acosh, ONE) LIBM(atanh, ONE)
LIBM(pow, TWO) LIBM(atan2, TWO) LIBM(hypot, TWO) LIBM(copysign, TWO) LIBM(fmod, TWO)
LIBM(fma, THREE)
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// A thread runs undisturbed until it waits, so plain updates are atomic.
#define ATOMIC_ADD(T) inline T atomicAdd(T* at, T x) { T old = *at; *at = old + x; return old; }
ATOMIC_ADD(float) ATOMIC_ADD(double) ATOMIC_ADD(unsigned) ATOMIC_ADD(unsigned long long)
inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
  unsigned old = *at;
  if (old == expected) *at = value;
  return old;
}

namespace stand_in {
template <class T> T take(const char*& bytes) {
  T value;
  __builtin_memcpy(&value, bytes, sizeof value);
  bytes += sizeof value;
  return value;
}
// Braces evaluate from left to right, which the arguments of a plain call need not.
struct InOrder { template <class... A> InOrder(void (*kernel)(A...), A... a) { kernel(a...); } };
template <class... A> void call(void (*kernel)(A...), const char* bytes) {
  InOrder{kernel, take<A>(bytes)...};
}
template <class... A> const char* sizes(void (*)(A...)) {
  static const char each[] = {sizeof(A)..., 0};
  return each;
}
}  // namespace stand_in

extern "C" char __start_block_shared[] __attribute__((weak));
extern "C" char __stop_block_shared[] __attribute__((weak));

#define STAND_IN_EXPORT(name)                                                   \
  extern "C" const char* name##_sizes() { return stand_in::sizes(name); }       \
  extern "C" void name##_thread(const char* bytes) { stand_in::call(name, bytes); } \
  extern "C" void name##_spoil() {                                              \
    long size = __stop_block_shared - __start_block_shared;                     \
    if (size) __builtin_memset(__start_block_shared, 0xff, size);               \
  }
