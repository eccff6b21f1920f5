#include "head.h"
#include "layers.h"
