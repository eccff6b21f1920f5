// The AVX2 build. The AVX-512 builds include this file, with macros that vectors.h reads.
// A drafter's C code lies beside its Python, and all of it goes into this one library.
#include "drafters/attached/drafter.h"
#include "drafters/copy.h"
#include "drafters/independent/drafter.h"
#include "drafters/self_drafter.h"
#include "round.h"
