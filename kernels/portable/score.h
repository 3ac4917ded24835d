// Log probabilities, equal in every bit to src/sampling/logprobs.rs. Many blocks add up a row's masses, and one
// then scores it, after its draw.
#pragma once

#define MOST_TOP 20u
#define MOST_NAMED 32u

struct Scores {
    // Zero if the logits are not finite, and then nothing else is written.
    u32 finite;
    u32 top_count;
    float chosen;
    u32 top_tokens[MOST_TOP];
    float top[MOST_TOP], named[MOST_NAMED];
};

struct ScoreArgs {
    // With the model's own logits, and their maxima.
    DrawArgs draw;
    DEVICE const u32* words;
    // `LANES` sums a row.
    DEVICE u64* masses;
    DEVICE Scores* scores;
};

struct Normaliser {
    float largest, log_total;
    // Adding zero drops the sign of a zero.
    METHOD float logprob(float logit) const { return logit - largest - log_total + 0.0f; }
};

// A warp takes a segment.
KERNEL_SHARING(add_masses, ScoreArgs, DRAW_THREADS, Workspace) {
    if (at.row >= args.draw.pass->outputs) return;
    const bool is_wanted = steering_of(args.words, at.row).named.at != 0;
    await_inputs();
    if (!is_wanted) return;
    const Tokens row = row_of(args.draw, at);
    const float largest = value_of(u32(block_max(own_maximum(args.draw, at), shared, at)));
    if (!(fabs(largest) < INFINITE)) return;
    const u32 start = (at.part * (DRAW_THREADS / LANES) + at.warp()) * args.draw.segment_length;
    const u32 end = min(start + args.draw.segment_length, row.count);
    u64 mass = 0;
    for (u32 token = start + 4 * at.lane(); token < end; token += 4 * LANES) {
        const Quad four = load_quad(row.logits + token);
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (token + i < end) mass += u64(exact_exp(four.v[i] - largest) * MASS_UNIT);
        }
    }
    mass = block_sum(mass, shared, at);
    if (at.thread_id == 0) args.masses[at.row * LANES + at.part] = mass;
}

// Leaves the keys of the row's best `count` in `shared.maxima`, in no order, and returns how many there are.
INLINE u32 list_best(ARGUMENT const DrawArgs& args, float largest, u32 count, LOCAL Lists& shared, Place at) {
    Tokens tokens = shortlist(args, largest, count, shared, at);
    if (tokens.count > LIST_ROOM) tokens = row_of(args, at);
    const u64 least = prefix_bound(tokens, Scale{}, count, shared.work, at);
    if (at.thread_id == 0) shared.listed = 0;
    block_barrier();
    for (u32 index = at.thread_id; index < tokens.count; index += DRAW_THREADS) {
        if (tokens.key(index) >= least) shared.maxima[local_add(&shared.listed, 1)] = tokens.key(index);
    }
    block_barrier();
    return shared.listed;
}

KERNEL_SHARING(score, ScoreArgs, DRAW_THREADS, Lists) {
    if (at.row >= args.draw.pass->outputs) return;
    const Steering steering = steering_of(args.words, at.row);
    await_inputs();
    if (steering.named.at == 0) return;
    DEVICE Scores& scores = args.scores[at.row];
    DEVICE const float* logits = row_of(args.draw, at).logits;
    const float largest = largest_logit(args.draw, shared, at);
    const bool finite = fabs(largest) < INFINITE;
    if (at.thread_id == 0) scores.finite = finite;
    if (!finite) return;

    const bool has_part = at.lane() * (DRAW_THREADS / LANES) < args.draw.segments;
    const u64 mass = warp_sum(has_part ? args.masses[at.row * LANES + at.lane()] : 0);
    const Normaliser row{largest, exact_ln(nearest_float(mass) / MASS_UNIT)};
    if (at.thread_id < steering.named.count) {
        scores.named[at.thread_id] = row.logprob(logits[args.words[steering.named.at + at.thread_id]]);
    }

    const u32 found = steering.top > 0 ? list_best(args.draw, largest, steering.top, shared, at) : 0;
    if (at.thread_id < found) {
        const u64 key = shared.maxima[at.thread_id];
        u32 rank = 0;
        for (u32 other = 0; other < found; other++) rank += shared.maxima[other] > key;
        scores.top_tokens[rank] = token_of(key);
        scores.top[rank] = row.logprob(logit_of(key));
    }
    if (at.thread_id > 0) return;
    scores.top_count = found;
    DEVICE const Drawn& drawn = args.draw.drawn[at.row];
    if (drawn.count > 0) scores.chosen = row.logprob(logits[drawn.tokens[0]]);
}
