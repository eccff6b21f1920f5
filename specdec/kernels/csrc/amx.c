#define WITH_AMX
#include "avx512_vnni.c"
