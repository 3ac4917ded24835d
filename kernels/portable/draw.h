// The keyed draw, equal in every bit to src/sampling/draw.rs.
//
// Many blocks find the largest logit of each segment of a row. One block then lists the tokens that can matter: the
// best k all lie at or above the k-th best of those maxima. Only when no short list will do does it walk the row.
#pragma once

#define RANKED 4u
#define MAXIMA_WARPS 8u
// The longest prefix that is listed, and the room for it and for its ties.
#define LISTED_PREFIX 256u
#define LIST_ROOM 2048u

// No tokens mean that the logits are not finite.
struct Drawn {
    u32 count;
    u32 tokens[RANKED];
    float scores[RANKED];
};

struct DrawArgs {
    DEVICE const Pass* pass;
    Projection logits;
    // `DRAW_THREADS` levels a row.
    DEVICE u32* maxima;
    DEVICE Drawn* drawn;
    // At most `DRAW_THREADS` segments, each a multiple of 128 tokens long.
    u32 segments, segment_length;
};

KERNEL(segment_maxima, DrawArgs, MAXIMA_WARPS * LANES) {
    const u32 segment = at.part * MAXIMA_WARPS + at.warp();
    if (at.row >= args.pass->outputs || segment >= args.segments) return;
    DEVICE const float* logits = args.logits.values + u64(at.row) * args.logits.row_stride;
    const u32 start = segment * args.segment_length, end = min(start + args.segment_length, args.logits.width);
    await_inputs();
    u32 level = 0;
    for (u32 token = start + 4 * at.lane(); token < end; token += 4 * LANES) {
        const Quad four = load_quad(logits + token);
        UNROLL for (u32 i = 0; i < 4; i++) level = max(level, token + i < end ? level_of(four.v[i]) : 0);
    }
    level = warp_max(level);
    if (at.lane() == 0) args.maxima[at.row * DRAW_THREADS + segment] = level;
}

INLINE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ul;
    x = (x ^ x >> 27) * 0x94D049BB133111EBul;
    return x ^ x >> 31;
}

INLINE u64 noise_at(Request request) {
    const u64 stream = mix((u64(request.seed_high) << 32 | request.seed_low) + 0x9E3779B97F4A7C15ul);
    return mix(stream ^ request.position * 0xD1B54A32D192ED03ul);
}

INLINE float gumbel(u64 noise, u32 token) {
    const float uniform = (float(u32(mix(noise ^ token) >> 41)) + 0.5f) * (1.0f / 8388608.0f);
    return -exact_ln(-exact_ln(uniform));
}

// A zero key is no token.
struct Scored {
    float score;
    u64 key;
    METHOD bool beats(Scored other) const { return score > other.score || (score == other.score && key > other.key); }
};

// Appends the keys of a segment that reach `least`. The count goes on past the room.
INLINE void list_segment(Tokens row, u32 start, u32 end, u64 least, LOCAL u64* list, LOCAL u32* count, u32 lane) {
    for (u32 token = start + 4 * lane; token < end; token += 4 * LANES) {
        const Quad four = load_quad(row.logits + token);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u64 key = key_of(four.v[i], token + i);
            if (token + i >= end || key < least) continue;
            const u32 index = local_add(count, 1);
            if (index < LIST_ROOM) list[index] = key;
        }
    }
}

// Applies top-k and top-p. `list` is a prefix of the order, and holds the best `top_k` if `list_suffices`.
INLINE Tokens survivors(Tokens row, Tokens list, bool list_suffices, Request request, Scale masses,
                        LOCAL Workspace& work, Place at) {
    const bool listed = list.count <= LIST_ROOM;
    Tokens tokens = listed && list_suffices ? list : row;
    if (request.top_k > 0) tokens.least = prefix_bound(tokens, Scale{}, request.top_k, work, at);
    if (request.nucleus > 0) {
        const u64 total = total_weight(tokens, masses, work, at), fraction = (1u << 24) - 1;
        const u64 needed = (total >> 24) * request.nucleus + (((total & fraction) * request.nucleus + fraction) >> 24);
        list.least = tokens.least;
        if (tokens.logits && listed && total_weight(list, masses, work, at) >= needed) tokens = list;
        tokens.least = prefix_bound(tokens, masses, needed, work, at);
    }
    return tokens;
}

struct Lists {
    Workspace work;
    u64 maxima[DRAW_THREADS], list[LIST_ROOM];
    u32 listed;
};

INLINE u32 own_maximum(ARGUMENT const DrawArgs& args, Place at) {
    return at.thread_id < args.segments ? args.maxima[at.row * DRAW_THREADS + at.thread_id] : 0;
}

// The block's row, but for logits of minus infinity.
INLINE Tokens row_of(ARGUMENT const DrawArgs& args, Place at) {
    const u64 finite = u64(level_of(-INFINITE) + 1) << TOKEN_BITS;
    return Tokens{args.logits.values + u64(at.row) * args.logits.row_stride, nullptr, args.logits.width, finite};
}

// It also readies the lists for `shortlist`.
INLINE float largest_logit(ARGUMENT const DrawArgs& args, LOCAL Lists& shared, Place at) {
    const u32 level = own_maximum(args, at);
    shared.maxima[at.thread_id] = u64(level) << TOKEN_BITS | at.thread_id;
    if (at.thread_id == 0) shared.listed = 0;
    return value_of(u32(block_max(level, shared.work, at)));
}

// A prefix of the row's order with its best `count`, unless it overflows the room.
INLINE Tokens shortlist(ARGUMENT const DrawArgs& args, float largest, u32 count, LOCAL Lists& shared, Place at) {
    const Tokens row = row_of(args, at), segments{nullptr, shared.maxima, args.segments, row.least};
    u64 least = count == 1 ? key_of(largest, 0) : prefix_bound(segments, Scale{}, count, shared.work, at);
    least &= ~u64(TOKEN_MASK);
    for (u32 segment = at.warp(); segment < args.segments; segment += DRAW_THREADS / LANES) {
        if (shared.maxima[segment] < least) continue;
        const u32 start = segment * args.segment_length, end = min(start + args.segment_length, row.count);
        list_segment(row, start, end, least, shared.list, &shared.listed, at.lane());
    }
    block_barrier();
    return Tokens{nullptr, shared.list, shared.listed, row.least};
}

KERNEL_SHARING(draw, DrawArgs, DRAW_THREADS, Lists) {
    LOCAL Workspace& work = shared.work;
    if (at.row >= args.pass->outputs) return;
    const Request request = section<Request>(args.pass, args.pass->requests_at)[at.row];
    await_inputs();
    if (request.count == 0) return;
    DEVICE Drawn& drawn = args.drawn[at.row];
    const bool greedy = request.divisor == 0.0f;
    const Tokens row = row_of(args, at);
    const float largest = largest_logit(args, shared, at);
    const float top = greedy ? largest : largest / request.divisor;
    if (!(fabs(top) < INFINITE)) {
        if (at.thread_id == 0) drawn.count = 0;
        return;
    }

    const u32 prefix = greedy ? request.count : request.top_k;
    const bool list_suffices = prefix > 0 && prefix <= LISTED_PREFIX;
    const Tokens short_list = shortlist(args, largest, list_suffices ? prefix : LISTED_PREFIX, shared, at);
    const Tokens tokens = survivors(row, short_list, list_suffices, request, Scale{request.divisor, top}, work, at);

    // Each thread's best scores, after min-p.
    const u64 noise = noise_at(request);
    Scored best[RANKED];
    UNROLL for (u32 i = 0; i < RANKED; i++) best[i] = Scored{-INFINITE, 0};
    for (u32 index = at.thread_id; index < tokens.count; index += DRAW_THREADS) {
        const u64 key = tokens.key(index);
        if (key < tokens.least) continue;
        Scored next{logit_of(key), key};
        if (!greedy) {
            const float scaled = next.score / request.divisor;
            if (scaled < top + request.floor) continue;
            next.score = scaled + gumbel(noise, token_of(key));
        }
        if (!next.beats(best[RANKED - 1])) continue;
        UNROLL for (u32 i = 0; i < RANKED; i++) {
            const Scored held = best[i];
            if (next.beats(held)) best[i] = next, next = held;
        }
    }

    // The block's best, one at a time.
    u32 found = 0;
    for (; found < request.count; found++) {
        const u32 own = level_of(best[0].score);
        const u64 winner = block_max(own == block_max(own, work, at) ? best[0].key : 0, work, at);
        if (winner == 0) break;
        if (winner != best[0].key) continue;
        drawn.tokens[found] = token_of(winner);
        // A key does not keep the sign of a zero.
        drawn.scores[found] = greedy ? row.logits[token_of(winner)] : best[0].score;
        UNROLL for (u32 i = 0; i < RANKED; i++) best[i] = i + 1 < RANKED ? best[i + 1] : Scored{-INFINITE, 0};
    }
    if (at.thread_id == 0) drawn.count = found;
}
