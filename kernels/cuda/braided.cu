// The kernels of models with several streams and sparse attention, and attention over their notes and pools.
#include "prelude.cuh"

#include "../portable/layout.h"
#include "../portable/math.h"
#include "../portable/select.h"
#include "../portable/softmax.h"
#include "../portable/spans.h"
#include "instructions.cuh"

#include "../portable/columns.h"
#include "../portable/latent.h"
#include "../portable/notes.h"
#include "../portable/stripe.h"

#include "../portable/groups.h"
#include "../portable/heads.h"
#include "../portable/lists.h"
#include "../portable/streams.h"

#include "../portable/ngrams.h"
#include "../portable/pools.h"

#include "attention.cuh"
#include "copying.cuh"

#if __CUDA_ARCH__ >= 900
#include "abreast.cuh"
#endif
