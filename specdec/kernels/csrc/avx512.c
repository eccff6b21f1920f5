#define WITH_AVX512
#include "avx2.c"
