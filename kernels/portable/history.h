// The plan of a pass through recurrent layers, and the causal convolution. src/backend/gpu/recurrent.rs makes the plan.
#pragma once

#define NONE 0xffffffffu
// The top two bits of a source say where an input is: in a row of this pass, among the drafts kept from the last
// pass, in the sequence's history, or before the start of the text.
#define SOURCE_SHIFT 30u
#define SOURCE_INDEX 0x3fffffffu
#define FROM_ROW 0u
#define FROM_KEPT 1u
#define FROM_HISTORY 2u
#define EARLIER_TAPS 3u

// The head of the plan. An `Ancestry` for each row follows it directly.
struct Plan {
    u32 rows, sequences;
    // Offsets in words.
    u32 sequences_at, steps_at;
};

struct Ancestry {
    // The sources of the inputs before the row's own, the newest first.
    u32 earlier[EARLIER_TAPS];
    // Where a draft's input is kept.
    u32 keep;
    u32 home;
};

struct Course {
    u32 home, fresh, last_settled, first_step, steps;
    // So many of the first steps neither load nor save a state.
    u32 plain_steps;
};

template <class T> INLINE DEVICE const T* plan_section(DEVICE const Plan* plan, u32 offset) {
    return (DEVICE const T*)((DEVICE const u32*)plan + offset);
}

INLINE Ancestry ancestry_of(DEVICE const Plan* plan, u32 row) { return ((DEVICE const Ancestry*)(plan + 1))[row]; }

struct ConvolveArgs {
    DEVICE const Plan* plan;
    Projection input;
    // Four taps a channel, the oldest first.
    DEVICE const float* taps;
    // Null if there is none.
    DEVICE const float* bias;
    // bf16, as [home][age][channel] and [draft][channel].
    DEVICE u16* history;
    DEVICE u16* kept;
    DEVICE float* out;
    // Set for a pass of one row, which then needs no `settle_history`.
    u32 settles;
};

#define CONVOLVE_THREADS 128u

INLINE DEVICE RoundedQuad* history_at(ARGUMENT const ConvolveArgs& args, u32 home, u32 age, u32 column) {
    return (DEVICE RoundedQuad*)(args.history + (u64(home) * EARLIER_TAPS + age) * args.input.width + column);
}

INLINE DEVICE RoundedQuad* kept_at(ARGUMENT const ConvolveArgs& args, u32 draft, u32 column) {
    return (DEVICE RoundedQuad*)(args.kept + u64(draft) * args.input.width + column);
}

// An input is rounded wherever it comes from, so a row sees the same values in any pass.
INLINE RoundedQuad input_from(ARGUMENT const ConvolveArgs& args, u32 source, u32 home, u32 column) {
    const u32 place = source >> SOURCE_SHIFT, index = source & SOURCE_INDEX;
    if (place == FROM_ROW) return rounded(read_projection(args.input, index, column));
    if (place == FROM_KEPT) return *kept_at(args, index, column);
    if (place == FROM_HISTORY) return *history_at(args, home, index, column);
    return RoundedQuad{0, 0};
}

// One thread for four channels of a row.
KERNEL(convolve, ConvolveArgs, CONVOLVE_THREADS) {
    const u32 column = 4 * (at.part * CONVOLVE_THREADS + at.thread_id);
    if (at.row >= args.plan->rows || column >= args.input.width) return;
    const Ancestry ancestry = ancestry_of(args.plan, at.row);
    Quad taps[4];
    UNROLL for (u32 i = 0; i < 4; i++) taps[i] = load_quad(args.taps + 4 * (column + i));
    Quad sum = {};
    if (args.bias) sum = load_quad(args.bias + column);
    await_inputs();

    RoundedQuad inputs[4];
    UNROLL for (u32 age = 0; age < 4; age++) {
        inputs[age] = input_from(args, age == 0 ? at.row : ancestry.earlier[age - 1], ancestry.home, column);
    }
    if (ancestry.keep != NONE) *kept_at(args, ancestry.keep, column) = inputs[0];
    if (args.settles) {
        UNROLL for (u32 age = 0; age < EARLIER_TAPS; age++) *history_at(args, ancestry.home, age, column) = inputs[age];
    }
    UNROLL for (u32 age = 0; age < 4; age++) {
        const Quad x = widened(inputs[age]);
        UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = fma(taps[i].v[3 - age], x.v[i], sum.v[i]);
    }
    UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = silu_times(sum.v[i], 1.0f);
    *(DEVICE Quad*)(args.out + u64(at.row) * args.input.width + column) = sum;
}

// Once every row has read it, moves each history up to its last settled row. One thread for four channels.
KERNEL(settle_history, ConvolveArgs, CONVOLVE_THREADS) {
    const u32 column = 4 * (at.part * CONVOLVE_THREADS + at.thread_id);
    if (at.row >= args.plan->sequences || column >= args.input.width) return;
    const u32 row = plan_section<Course>(args.plan, args.plan->sequences_at)[at.row].last_settled;
    const Ancestry ancestry = ancestry_of(args.plan, row);
    await_inputs();
    RoundedQuad inputs[EARLIER_TAPS];
    UNROLL for (u32 age = 0; age < EARLIER_TAPS; age++) {
        inputs[age] = input_from(args, age == 0 ? row : ancestry.earlier[age - 1], ancestry.home, column);
    }
    UNROLL for (u32 age = 0; age < EARLIER_TAPS; age++) *history_at(args, ancestry.home, age, column) = inputs[age];
}
