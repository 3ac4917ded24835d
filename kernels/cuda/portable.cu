// The portable kernels, built for CUDA.
#include "prelude.cuh"

#include "../portable/layout.h"
#include "../portable/math.h"
#include "../portable/select.h"
#include "../portable/softmax.h"

#include "../portable/bf16.h"
#include "../portable/columns.h"
#include "../portable/hadamard.h"
#include "../portable/stripe.h"

#include "../portable/attached.h"
#include "../portable/bandwidth.h"
#include "../portable/copy.h"
#include "../portable/draw.h"
#include "../portable/experts.h"
#include "../portable/gated_norm.h"
#include "../portable/glu.h"
#include "../portable/map.h"
#include "../portable/merge.h"
#include "../portable/norm.h"
#include "../portable/rope.h"
#include "../portable/rotate.h"
#include "../portable/sandwich.h"

#include "../portable/history.h"

#include "../portable/ready.h"

#include "../portable/delta.h"

#include "../portable/steer.h"

#include "../portable/score.h"
