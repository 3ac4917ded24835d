// The plan of a pass through recurrent layers, which src/backend/gpu/recurrent.rs makes, and a convolution's history.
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

struct Convolution {
    Projection input;
    // Four taps a channel, the oldest first.
    DEVICE const float* taps;
    // Null if there is none.
    DEVICE const float* bias;
    // bf16, as [home][age][channel] and [draft][channel].
    DEVICE u16* history;
    DEVICE u16* kept;
};

INLINE DEVICE RoundedQuad* history_at(ARGUMENT const Convolution& of, u32 home, u32 age, u32 column) {
    return (DEVICE RoundedQuad*)(of.history + (u64(home) * EARLIER_TAPS + age) * of.input.width + column);
}

INLINE DEVICE RoundedQuad* kept_at(ARGUMENT const Convolution& of, u32 draft, u32 column) {
    return (DEVICE RoundedQuad*)(of.kept + u64(draft) * of.input.width + column);
}

// An input is rounded wherever it comes from, so a row sees the same values in any pass.
INLINE RoundedQuad input_from(ARGUMENT const Convolution& of, u32 source, u32 home, u32 column) {
    const u32 place = source >> SOURCE_SHIFT, index = source & SOURCE_INDEX;
    if (place == FROM_ROW) return rounded(read_projection(of.input, index, column));
    if (place == FROM_KEPT) return *kept_at(of, index, column);
    if (place == FROM_HISTORY) return *history_at(of, home, index, column);
    return RoundedQuad{0, 0};
}

// Moves four channels of a history up to its last settled `row`. Every row must have read it, so the next kernel does
// this.
INLINE void settle_history(ARGUMENT const Convolution& of, DEVICE const Plan* plan, u32 row, u32 column) {
    if (column >= of.input.width) return;
    const Ancestry ancestry = ancestry_of(plan, row);
    await_inputs();
    RoundedQuad inputs[EARLIER_TAPS];
    UNROLL for (u32 age = 0; age < EARLIER_TAPS; age++) {
        inputs[age] = input_from(of, age == 0 ? row : ancestry.earlier[age - 1], ancestry.home, column);
    }
    UNROLL for (u32 age = 0; age < EARLIER_TAPS; age++) *history_at(of, ancestry.home, age, column) = inputs[age];
}
