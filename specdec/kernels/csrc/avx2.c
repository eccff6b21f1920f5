#include "drafters/attached/head.h"
#include "layers.h"
