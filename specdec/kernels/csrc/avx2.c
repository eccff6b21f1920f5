// The AVX2 build. The AVX-512 builds include this file, with macros that vectors.h reads.
// It includes the attached drafter's head.h, so that one library holds the kernels and the head.
#include "drafters/attached/head.h"
#include "layers.h"
