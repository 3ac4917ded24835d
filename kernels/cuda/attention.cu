// Attention over bf16 keys and values.
#include "prelude.cuh"

#include "../portable/layout.h"
#include "../portable/math.h"
#include "../portable/softmax.h"
#include "../portable/spans.h"
#include "instructions.cuh"

#include "../portable/bf16.h"
#include "attention.cuh"
#include "copying.cuh"
