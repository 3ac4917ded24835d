// Hyper-connections, as src/program/streams.rs describes them.
#pragma once

#define STREAMS 4u
#define STREAM_SHARE 0.25f
#define CELLS (STREAMS * STREAMS)
#define MIXES_WIDTH 32u
// For the kernels with one thread for four columns of a stream.
#define COLUMN_THREADS 128u

struct StripeSums {
    float of[3][STRIPE_THREADS / LANES];
};

// Over four lanes that lie so far `apart`. No shuffle waits for another.
INLINE float line_sum(float value, u32 apart) {
    return (value + shuffle_xor(value, apart)) + (shuffle_xor(value, 2 * apart) + shuffle_xor(value, 3 * apart));
}

struct InjectArgs {
    DEVICE const u32* rows;
    DEVICE float* streams;
    DEVICE const float* gain;
    // Either has no slices if there is none.
    Projection delta, gates;
    Activation out;
    float epsilon;
};

// One block for each stream of a row.
KERNEL_SHARING(inject_streams, InjectArgs, STRIPE_THREADS, StripeSums) {
    const u32 width = args.out.width / STREAMS, first = at.part * width;
    if (at.row >= *args.rows) return;
    DEVICE float* stream = args.streams + u64(at.row) * args.out.width + first;
    const Stripe gains = load_stripe(args.gain + first, width, at);
    await_inputs();
    Stripe x = load_stripe(stream, width, at);
    const Stripe delta = read_stripe(args.delta, at.row, 0, width, at);
    const float gate = read_value<FINE_SLICES>(args.gates, at.row, at.part);
    // Without gates, this is 1.
    add_scaled_stripe(x, 2.0f * sigmoid(gate * STREAM_SHARE), delta);
    const float factor = stripe_factor(x, width, args.epsilon, at, shared.of[0]);
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) {
        const u32 column = stripe_column(at, q);
        if (column >= width) break;
        *(DEVICE Quad*)(stream + column) = x.quads[q];
        *activation_at(args.out, at.row, first + column) = rounded(normalised(x.quads[q], factor, gains.quads[q]));
    }
}

struct AverageArgs {
    DEVICE const u32* rows;
    Columns input, out;
    // With no slices, there are none.
    Projection gates;
    // Of the output.
    u32 width;
};

// It has no use for the gates.
KERNEL(squeeze_gates, AverageArgs, COLUMN_THREADS) {
    const u32 column = 4 * (at.part * COLUMN_THREADS + at.thread_id);
    if (at.row >= *args.rows || column >= args.width) return;
    await_inputs();
    Quad x = read_projection<FINE_SLICES>(args.input.wide, at.row, column);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = silu_times(x.v[i] * STREAM_SHARE, 1.0f);
    write_columns(args.out, at.row, column, x);
}

// Neighbouring lanes take the same four columns of each stream.
KERNEL(average_streams, AverageArgs, COLUMN_THREADS) {
    const u32 column = at.part * COLUMN_THREADS + at.thread_id / STREAMS * 4, stream = at.thread_id % STREAMS;
    if (at.row >= *args.rows || column >= args.width) return;
    await_inputs();
    const Quad gates = read_projection(args.gates, at.row, stream * args.width + column);
    Quad x = read_columns(args.input, at.row, stream * args.width + column);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] *= (args.gates.slices > 0 ? sigmoid(gates.v[i]) : 1.0f) * STREAM_SHARE;
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = line_sum(x.v[i], 1);
    if (stream == 0) write_columns(args.out, at.row, column, x);
}

struct RemixArgs {
    DEVICE const u32* rows;
    DEVICE float* streams;
    // Null, or each row's shares and then its mix, as [from][to].
    DEVICE const float* mixes;
    // With no slices, nothing is added.
    Projection delta;
    Activation out;
};

KERNEL(remix_streams, RemixArgs, COLUMN_THREADS) {
    const u32 column = 4 * (at.part * COLUMN_THREADS + at.thread_id), width = args.out.width / STREAMS;
    if (at.row >= *args.rows || column >= width) return;
    DEVICE float* streams = args.streams + u64(at.row) * args.out.width + column;
    await_inputs();
    const Quad delta = read_projection(args.delta, at.row, column);
    Quad x[STREAMS], mixes[1 + STREAMS] = {};
    UNROLL for (u32 s = 0; s < STREAMS; s++) x[s] = load_quad(streams + s * width);
    if (args.mixes) {
        UNROLL for (u32 s = 0; s <= STREAMS; s++) mixes[s] = load_quad(args.mixes + at.row * MIXES_WIDTH + 4 * s);
    }
    UNROLL for (u32 to = 0; to < STREAMS; to++) {
        Quad after;
        UNROLL for (u32 i = 0; i < 4; i++) {
            float sum = mixes[0].v[to] * delta.v[i];
            UNROLL for (u32 from = 0; from < STREAMS; from++) sum = fma(mixes[1 + from].v[to], x[from].v[i], sum);
            after.v[i] = args.mixes ? sum : x[to].v[i] + delta.v[i];
        }
        *(DEVICE Quad*)(streams + to * width) = after;
        *activation_at(args.out, at.row, to * width + column) = rounded(after);
    }
}

struct CollapseArgs {
    DEVICE const u32* rows;
    DEVICE const float *streams, *scales, *bases, *gain;
    DEVICE float* mixes;
    Projection raw;
    Activation out;
    float floor, epsilon;
    u32 rounds;
};

// By one warp. A lane has the logit of one cell of the mix, or past those of a share.
INLINE void store_mix(ARGUMENT const CollapseArgs& args, float logit, Place at) {
    const float larger = max(logit, shuffle_xor(logit, 1));
    const float mass = exact_exp(logit - max(larger, shuffle_xor(larger, 2)));
    float mix = mass / line_sum(mass, 1) + args.floor;
    ROLLED for (u32 round = 0; round < args.rounds; round++) {
        if (round > 0) mix /= line_sum(mix, 1) + args.floor;
        mix /= line_sum(mix, STREAMS) + args.floor;
    }
    DEVICE float* out = args.mixes + at.row * MIXES_WIDTH;
    if (at.lane() < CELLS) out[STREAMS + at.lane()] = mix;
    else if (at.lane() < CELLS + STREAMS) out[at.lane() - CELLS] = 2.0f * sigmoid(logit);
}

// One block weighs a row's streams. A second one finds any mix, whose long chain of divisions then holds nothing up.
KERNEL_SHARING(collapse_streams, CollapseArgs, STRIPE_THREADS, StripeSums) {
    const u32 width = args.out.width;
    if (at.row >= *args.rows) return;
    const Stripe gains = load_stripe(args.gain, width, at);
    // A lane finds one logit: of a stream's weight, of a share, or of the mix. Its neighbours have the others.
    const u32 kind = at.part == 0 ? 0 : at.lane() < CELLS ? 2 : 1;
    const u32 own = kind * STREAMS + (kind == 2 ? at.lane() : at.lane() % STREAMS);
    const float base = args.bases[own], scale = args.scales[kind];
    await_inputs();
    const float raw = read_value<FINE_SLICES>(args.raw, at.row, own);
    Stripe x[STREAMS], sum = {};
    DEVICE const float* streams = args.streams + u64(at.row) * STREAMS * width;
    UNROLL for (u32 s = 0; s < STREAMS; s++) x[s] = load_stripe(streams + s * width, width, at);
    float squares = 0.0f;
    UNROLL for (u32 s = 0; s < STREAMS; s++) squares = add_stripe_squares(squares, x[s], width, at);
    const float shrink = inverse_rms(stripe_sum(squares, at, shared.of[0]), STREAMS * width, args.epsilon);
    const float logit = raw * shrink * scale + base;
    if (at.part > 0) {
        if (at.warp() == 0) store_mix(args, logit, at);
        return;
    }
    const float weight = sigmoid(logit) + args.floor;
    UNROLL for (u32 s = 0; s < STREAMS; s++) add_scaled_stripe(sum, line_sum(own == s ? weight : 0.0f, 1), x[s]);
    const float factor = stripe_factor(sum, width, args.epsilon, at, shared.of[1]);
    UNROLL for (u32 q = 0; q < STRIPE_QUADS; q++) {
        const u32 column = stripe_column(at, q);
        if (column >= width) break;
        *activation_at(args.out, at.row, column) = rounded(normalised(sum.quads[q], factor, gains.quads[q]));
    }
}
