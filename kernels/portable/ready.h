// Readies each row's step of a recurrence, once for all the blocks that take it: the convolution, unit queries and
// keys, and the rates.
#pragma once

enum Rule { DELTA, KIMI, MAMBA };

// For this kernel and the recurrence after it.
struct RecurArgs {
    DEVICE const Plan* plan;
    Convolution convolution;
    // Each row's queries, keys and values, or for Mamba-2 the other way round.
    DEVICE float* input;
    // For each row: each head's decay and write strength in a quad, and then Kimi's decays.
    DEVICE float* rates;
    // Mamba-2 has `skips` in place of `beta`.
    Projection beta, decay;
    DEVICE const float* skips;
    DEVICE const float* log_rates;
    DEVICE const float* biases;
    // As [home][block][quad][thread].
    DEVICE Quad* state;
    // For each draft: its keys, its values and its rates.
    DEVICE float* kept;
    DEVICE float* out;
    u32 rule, key_heads, key_dim, value_heads, value_dim;
    // The rows that a block readies.
    u32 run;
    // The least logarithm of one of Kimi's decays. It has those, and biases, for each dimension of a key.
    float floor;
};

#define READY_THREADS 128u

INLINE u32 rates_width(ARGUMENT const RecurArgs& args, u32 rule) {
    return 4 * args.value_heads + (rule == KIMI ? args.key_heads * args.key_dim : 0);
}

// The rates of a `head`, for the rows from `first` to `end`.
INLINE void ready_rates(ARGUMENT const RecurArgs& args, u32 head, u32 first, u32 end) {
    const float bias = args.biases[head], rate = exact_exp(args.log_rates[head]);
    await_inputs();
    ROLLED for (u32 row = first; row < end; row++) {
        const float beta = read_value(args.beta, row, head), decay = read_value(args.decay, row, head) + bias;
        const float alpha = args.rule == KIMI ? 1.0f : exact_exp(-rate * coarse_softplus(decay));
        const Quad rates = {{alpha, args.rule == MAMBA ? softplus(decay) : sigmoid(beta), 0.0f, 0.0f}};
        *(DEVICE Quad*)(args.rates + u64(row) * rates_width(args, args.rule) + 4 * head) = rates;
    }
}

// The same for four of Kimi's decays.
INLINE void ready_decays(ARGUMENT const RecurArgs& args, u32 column, u32 first, u32 end) {
    const Quad bias = load_quad(args.biases + column);
    const float rate = exact_exp(args.log_rates[column / args.key_dim]);
    await_inputs();
    ROLLED for (u32 row = first; row < end; row++) {
        Quad x = read_projection(args.decay, row, column);
        UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = exact_exp(args.floor * sigmoid(rate * (x.v[i] + bias.v[i])));
        *(DEVICE Quad*)(args.rates + u64(row) * rates_width(args, KIMI) + 4 * args.value_heads + column) = x;
    }
}

// What gives a head of `dim`, whose quads neighbouring lanes hold, this Euclidean `length`.
INLINE float rescaling(Quad x, u32 dim, float length) {
    float squares = add_squares(0.0f, x);
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2) {
        const float other = shuffle_xor(squares, mask);
        squares += 4 * mask < dim ? other : 0.0f;
    }
    return length / sqrt(squares + 1e-6f);
}

// The convolution of four channels. Along a chain it loads each input once. A lane past the end repeats the last quad.
INLINE void convolve(ARGUMENT const RecurArgs& args, Place at, u32 wanted, u32 first, u32 end) {
    ARGUMENT const Convolution& of = args.convolution;
    const u32 column = min(wanted, of.input.width - 4), keys = args.key_heads * args.key_dim;
    const bool rescales = args.rule != MAMBA && wanted - 4 * at.lane() < 2 * keys;
    const float length = column < keys ? 1.0f / sqrt(float(args.key_dim)) : 1.0f;
    Ancestry next = ancestry_of(args.plan, first);
    Quad taps[4], bias = {};
    UNROLL for (u32 i = 0; i < 4; i++) taps[i] = load_quad(of.taps + 4 * (column + i));
    if (of.bias) bias = load_quad(of.bias + column);
    await_inputs();

    DEVICE const float* own_inputs = of.input.values + column;
    ROLLED for (u32 row = first + 1; row < end; row++) warm_line(own_inputs + u64(row) * of.input.row_stride);
    RoundedQuad inputs[4] = {};
    ROLLED for (u32 row = first; row < end; row++) {
        const Ancestry ancestry = next;
        next = ancestry_of(args.plan, min(row + 1, end - 1));
        const Quad own = read_projection(of.input, row, column);
        if (row > first && ancestry.earlier[0] == row - 1) {
            UNROLL for (u32 age = EARLIER_TAPS; age > 0; age--) inputs[age] = inputs[age - 1];
        } else {
            UNROLL for (u32 age = 1; age < 4; age++) {
                inputs[age] = input_from(of, ancestry.earlier[age - 1], ancestry.home, column);
            }
        }
        inputs[0] = rounded(own);
        Quad sum = bias;
        UNROLL for (u32 age = 0; age < 4; age++) {
            const Quad x = widened(inputs[age]);
            UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = fma(taps[i].v[3 - age], x.v[i], sum.v[i]);
        }
        UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = silu_times(sum.v[i], 1.0f);
        if (rescales) {
            const float factor = rescaling(sum, args.key_dim, length);
            UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] *= column < 2 * keys ? factor : 1.0f;
        }
        if (column != wanted) continue;
        if (ancestry.keep != NONE) *kept_at(of, ancestry.keep, column) = inputs[0];
        *(DEVICE Quad*)(args.input + u64(row) * of.input.width + column) = sum;
    }
}

// A thread takes a quad of a run of rows. The channels come first, in whole warps, and then the rates.
KERNEL(ready_steps, RecurArgs, READY_THREADS) {
    const u32 first = at.row * args.run, end = min(first + args.run, args.plan->rows);
    const u32 quad = at.part * READY_THREADS + at.thread_id;
    const u32 channels = (args.convolution.input.width / 4 + LANES - 1) / LANES * LANES;
    if (first >= end) return;
    if (quad < channels) return convolve(args, at, 4 * quad, first, end);
    const u32 own = quad - channels;
    if (own < args.value_heads) return ready_rates(args, own, first, end);
    if (4 * own < rates_width(args, args.rule)) ready_decays(args, 4 * (own - args.value_heads), first, end);
}
