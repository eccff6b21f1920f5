// All of the C code. setup.py compiles it once for each instruction set, with the macros that
// vectors.h reads. A drafter's C code lies beside its Python.
#include "beam_pass.h"
#include "drafters/attached/drafter.h"
#include "drafters/copy.h"
#include "drafters/independent/drafter.h"
#include "drafters/self_drafter.h"
#include "rescoring.h"
#include "round.h"
