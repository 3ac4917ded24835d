// Routed experts, around their two matmuls: each row's choices, their grouping by expert, and the sum of the results.
//
// A *pair* is one choice of one row. It gets a *seat*, a row of the experts' buffers, among those of its expert. In
// place, that is the row's own among them. Otherwise it is left to chance, since a matmul gives a row the same bits
// anywhere.
#pragma once

#define MOST_EXPERTS 1024u

struct RouteArgs {
    DEVICE const u32* rows;
    Projection scores;
    Routing routing;
    // Null, or they are added to the experts' masses, for the choice alone.
    DEVICE const float* biases;
    // Null, or what each expert's weight is multiplied by.
    DEVICE const float* scales;
    // For `route_by_token`: the rows, and the choices as [token][choice].
    DEVICE const Pass* pass;
    DEVICE const float* table;
    float total;
    // With biases, whether a mass is `root_mass` of its score, and not the sigmoid. Without, they are the softmax.
    u32 by_root;
    // Whether a pass of one row, in place, is seated here.
    u32 seats;
};

#define ROUTE_THREADS 512u

INLINE float root_mass(float score) { return sqrt(softplus(score)); }

// By one warp, with a lane for each choice.
INLINE void store_choices(ARGUMENT const RouteArgs& args, Place at, u32 expert, float mass, float scale) {
    const bool has_choice = at.lane() < args.routing.chosen;
    const float weight = mass / (warp_sum(has_choice ? mass : 0.0f) + 1e-20f) * args.total * scale;
    if (!has_choice) return;
    const u32 seat = 8 * at.lane();
    args.routing.pairs[at.row * args.routing.chosen + at.lane()] = Pairing{expert, seat, weight};
    if (args.seats) args.routing.tiles[at.lane()] = SeatTile{expert, seat, seat + 1};
    if (args.seats && at.lane() == 0) *args.routing.tile_count = args.routing.chosen;
}

struct Ballot {
    u64 keys[MOST_EXPERTS];
    // The keys that may be chosen, and the chosen ones in order.
    u64 contenders[MOST_EXPERTS], ranked[LANES];
    u32 contender_count;
    // Where there are biases.
    float masses[MOST_EXPERTS];
};

// By one warp. A key's rank is the count of keys above it. Only those from the last chosen among the lanes' best ones
// upwards can be chosen, and they are few.
INLINE void rank_keys(LOCAL Ballot& ballot, u32 padded, u32 chosen, u32 lane) {
    u64 best = 0;
    for (u32 expert = lane; expert < padded; expert += LANES) best = max(best, ballot.keys[expert]);
    ballot.contenders[lane] = best;
    warp_barrier();
    u32 rank = 0;
    UNROLL for (u32 other = 0; other < LANES; other++) rank += ballot.contenders[other] > best;
    if (best > 0 && rank == chosen - 1) ballot.ranked[0] = best;
    if (lane == 0) ballot.contender_count = 0;
    warp_barrier();
    const u64 least = ballot.ranked[0];
    for (u32 expert = lane; expert < padded; expert += LANES) {
        const u64 key = ballot.keys[expert];
        if (key >= least) ballot.contenders[local_add(&ballot.contender_count, 1)] = key;
    }
    warp_barrier();
    const u32 count = ballot.contender_count;
    for (u32 place = lane; place < count; place += LANES) {
        const u64 own = ballot.contenders[place];
        rank = 0;
        for (u32 other = 0; other < count; other++) rank += ballot.contenders[other] > own;
        if (rank < chosen) ballot.ranked[rank] = own;
    }
    warp_barrier();
}

// One block a row. As in a draw, a tie goes to the lower id and NaN comes first.
KERNEL_SHARING(route, RouteArgs, ROUTE_THREADS, Ballot) {
    const u32 experts = args.routing.experts, chosen = args.routing.chosen;
    if (at.row >= *args.rows) return;
    if (32 * at.thread_id < experts) {
        if (args.biases) warm_line(args.biases + 32 * at.thread_id);
        if (args.scales) warm_line(args.scales + 32 * at.thread_id);
    }
    await_inputs();
    const u32 padded = (experts + LANES - 1) / LANES * LANES;
    for (u32 expert = at.thread_id; expert < padded; expert += ROUTE_THREADS) {
        const u32 read = min(expert, experts - 1);
        const float bias = args.biases ? args.biases[read] : 0.0f;
        float score = read_value(args.scores, at.row, read);
        if (args.biases) {
            shared.masses[expert] = args.by_root ? root_mass(score) : sigmoid(score);
            score = shared.masses[expert] + bias;
        }
        shared.keys[expert] = expert < experts ? key_of(score, expert) : 0;
    }
    block_barrier();
    if (at.warp() > 0) return;
    rank_keys(shared, padded, chosen, at.lane());

    const u64 own = shared.ranked[at.lane() < chosen ? at.lane() : 0];
    const u32 expert = token_of(own);
    const float scale = args.scales ? args.scales[expert] : 1.0f;
    const float mass = args.biases ? shared.masses[expert] : exact_exp(logit_of(own) - logit_of(shared.ranked[0]));
    store_choices(args, at, expert, mass, scale);
}

// One warp a row.
KERNEL(route_by_token, RouteArgs, LANES) {
    const u32 chosen = args.routing.chosen;
    if (at.row >= *args.rows) return;
    const u32 expert = u32(args.table[rows_of(args.pass)[at.row].token * chosen + min(at.lane(), chosen - 1)]);
    const float scale = args.scales ? args.scales[expert] : 1.0f;
    await_inputs();
    store_choices(args, at, expert, root_mass(read_value(args.scores, at.row, expert)), scale);
}

struct SeatArgs {
    DEVICE const u32* rows;
    // Its tiles count experts from the first that this rank has. Another rank's pairs get no seat.
    Routing routing;
    u32 first_own;
};

struct Tallies {
    // Each expert's pairs, and then those that it has seated.
    u32 of[MOST_EXPERTS];
    u32 first_seat[MOST_EXPERTS], first_tile[MOST_EXPERTS];
    // Each warp's seats and tiles, in the two halves.
    u64 of_warp[MOST_EXPERTS / LANES];
};

// One block, with a thread for each expert.
KERNEL_SHARING(seat_pairs, SeatArgs, MOST_EXPERTS, Tallies) {
    const u32 pairs = *args.rows * args.routing.chosen, tile_rows = args.routing.tile_rows, expert = at.thread_id;
    shared.of[expert] = 0;
    await_inputs();
    block_barrier();
    for (u32 pair = at.thread_id; pair < pairs; pair += MOST_EXPERTS) {
        const u32 choice = args.routing.pairs[pair].expert - args.first_own;
        if (choice < args.routing.experts) local_add(&shared.of[choice], 1);
    }
    block_barrier();

    const u32 count = args.routing.in_place && shared.of[expert] > 0 ? *args.rows : shared.of[expert];
    const u32 tiles = (count + tile_rows - 1) / tile_rows;
    const u64 own = u64(tiles) << 32 | (count + 7) / 8 * 8;
    u64 through = warp_total_through(own, at.lane());
    if (at.lane() == LANES - 1) shared.of_warp[at.warp()] = through;
    block_barrier();
    through += warp_sum(at.lane() < at.warp() ? shared.of_warp[at.lane()] : 0);
    const u32 first_seat = u32(through - own), first_tile = u32((through - own) >> 32);
    for (u32 tile = 0; tile < tiles; tile++) {
        const u32 first = first_seat + tile * tile_rows, end = min(first + tile_rows, first_seat + count);
        args.routing.tiles[first_tile + tile] = SeatTile{expert, first, end};
    }
    if (expert == MOST_EXPERTS - 1) *args.routing.tile_count = first_tile + tiles;
    shared.of[expert] = 0, shared.first_seat[expert] = first_seat, shared.first_tile[expert] = first_tile;
    block_barrier();

    for (u32 pair = at.thread_id; pair < pairs; pair += MOST_EXPERTS) {
        const u32 choice = args.routing.pairs[pair].expert - args.first_own, row = pair / args.routing.chosen;
        if (choice >= args.routing.experts) continue;
        const u32 place = args.routing.in_place ? row : local_add(&shared.of[choice], 1);
        args.routing.pairs[pair].seat = shared.first_seat[choice] + place;
        args.routing.sitters[shared.first_tile[choice] * tile_rows + place] = row;
    }
}

// A *bench* is 8 seats of a tile, which lie interleaved in an activation. A block fills some chunks of one, with a warp
// for each seat. Written a seat at a time, every store would be half of a cache sector, which is several times slower.
#define BENCH_THREADS (8 * LANES)
#define BENCH_CHUNKS 4u

struct Bench {
    // The padding keeps the seats in different banks.
    RoundedQuad of[BENCH_CHUNKS][8][LANES + 2];
};

// A warp's seat, and the row in it. A free one repeats the bench's first, and nothing reads what comes of that.
struct Seating {
    u32 expert, bench, seat, row;
    // Whether the bench has any row.
    bool is_used;
};

INLINE Seating seating_of(Routing routing, Place at) {
    const u32 index = 8 * at.row / routing.tile_rows, offset = 8 * at.row % routing.tile_rows;
    const u32 tiles = *routing.tile_count, first_row = routing.sitters[8 * at.row];
    const u32 row = routing.sitters[8 * at.row + at.warp()];
    const SeatTile tile = routing.tiles[index];
    const u32 bench = tile.first + offset;
    const bool is_taken = bench + at.warp() < tile.end;
    return Seating{tile.expert, bench, bench + (is_taken ? at.warp() : 0), is_taken ? row : first_row,
                   index < tiles && bench < tile.end};
}

// A lane's column in one of its block's chunks. Past the `width`, it repeats the last quad.
INLINE u32 bench_column(Place at, u32 chunk, u32 width) {
    return min((at.part * BENCH_CHUNKS + chunk) * CHUNK + 4 * at.lane(), width - 4);
}

INLINE void store_bench(LOCAL const Bench& bench, Activation to, u32 first_seat, Place at) {
    block_barrier();
    const u32 seat = at.thread_id / 2 % 8, quad = at.thread_id / 16 * 2 + at.thread_id % 2;
    UNROLL for (u32 chunk = 0; chunk < BENCH_CHUNKS; chunk++) {
        const u32 column = (at.part * BENCH_CHUNKS + chunk) * CHUNK + 4 * quad;
        if (column < to.width) *activation_at(to, first_seat + seat, column) = bench.of[chunk][seat][quad];
    }
}

struct SpreadArgs {
    Routing routing;
    Activation from, to;
    Bases bases;
};

// Copies each row to its seats.
KERNEL_SHARING(spread_rows, SpreadArgs, BENCH_THREADS, Bench) {
    await_inputs();
    const Seating own = seating_of(args.routing, at);
    if (!own.is_used) return;
    RoundedQuad x[BENCH_CHUNKS];
    UNROLL for (u32 chunk = 0; chunk < BENCH_CHUNKS; chunk++) {
        x[chunk] = *activation_at(args.from, own.row, bench_column(at, chunk, args.to.width));
    }
    UNROLL for (u32 chunk = 0; chunk < BENCH_CHUNKS; chunk++) {
        const u32 column = bench_column(at, chunk, args.to.width);
        const Quad turned = change_basis(widened(x[chunk]), args.bases, own.expert, column, at, false);
        shared.of[chunk][at.warp()][at.lane()] = rounded(turned);
    }
    store_bench(shared, args.to, own.bench, at);
}

struct ActivateArgs {
    Routing routing;
    // A row for each seat, as wide as `to`. Without gates, the activation is the squared ReLU.
    DEVICE const float* gates;
    DEVICE const float* ups;
    Activation to;
    Curve curve;
    Bases gate_bases, up_bases, down_bases;
};

// The activation of each seat, for experts whose matmul applies none.
KERNEL_SHARING(activate_seats, ActivateArgs, BENCH_THREADS, Bench) {
    await_inputs();
    const Seating own = seating_of(args.routing, at);
    if (!own.is_used) return;
    const u64 start = u64(own.seat) * args.to.width;
    Quad ups[BENCH_CHUNKS];
    UNROLL for (u32 chunk = 0; chunk < BENCH_CHUNKS; chunk++) {
        ups[chunk] = load_quad(args.ups + start + bench_column(at, chunk, args.to.width));
    }
    UNROLL for (u32 chunk = 0; chunk < BENCH_CHUNKS; chunk++) {
        const u32 column = bench_column(at, chunk, args.to.width);
        Quad x = change_basis(ups[chunk], args.up_bases, own.expert, column, at, true);
        if (args.gates) {
            const Quad stored = load_quad(args.gates + start + column);
            const Quad gate = change_basis(stored, args.gate_bases, own.expert, column, at, true);
            UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = opened(args.curve, gate.v[i], x.v[i]);
        } else {
            UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = squared_relu(x.v[i]);
        }
        x = change_basis(x, args.down_bases, own.expert, column, at, false);
        shared.of[chunk][at.warp()][at.lane()] = rounded(x);
    }
    store_bench(shared, args.to, own.bench, at);
}

struct ParcelArgs {
    DEVICE const u32* rows;
    Routing routing;
    // A row for each seat, and one for each pair.
    DEVICE const float* results;
    DEVICE float* to;
    u32 first_own, width;
};

#define PARCEL_THREADS 128u

// Seats are left to chance, so a rank sends its own experts' results in the order of the pairs. One thread for four
// columns.
KERNEL(parcel_results, ParcelArgs, PARCEL_THREADS) {
    const u32 column = 4 * (at.part * PARCEL_THREADS + at.thread_id), chosen = args.routing.chosen;
    if (at.row >= *args.rows || column >= args.width) return;
    await_inputs();
    for (u32 pair = at.row * chosen; pair < (at.row + 1) * chosen; pair++) {
        const Pairing own = args.routing.pairs[pair];
        if (own.expert - args.first_own >= args.routing.experts) continue;
        const Quad result = load_quad(args.results + u64(own.seat) * args.width + column);
        *(DEVICE Quad*)(args.to + u64(pair) * args.width + column) = result;
    }
}

// How many ranks share how many experts, evenly and in order, and the pairs in each one's parcel. All zero for one.
struct Owners {
    u32 ranks, experts, pairs;
};

struct MixArgs {
    DEVICE const u32* rows;
    Routing routing;
    // As wide as `out`: a row for each seat, or every rank's parcel.
    DEVICE const float* results;
    Bases bases;
    // Either has no slices if there is none.
    Projection common, gate;
    DEVICE float* out;
    u32 width;
    Owners owners;
};

#define MIX_THREADS 128u
// The results whose loads are in flight together.
#define MIX_BATCH 8u

// Adds a row's results in the order of its choices, and then any shared expert's. One thread for four columns.
KERNEL(mix_experts, MixArgs, MIX_THREADS) {
    const u32 column = 4 * (at.part * MIX_THREADS + at.thread_id), chosen = args.routing.chosen, width = args.width;
    if (at.row >= *args.rows || column >= width) return;
    DEVICE const Pairing* own = args.routing.pairs + at.row * chosen;
    DEVICE const float* columns = args.results + column;
    await_inputs();
    Quad sum = {}, common = {};
    float gate = 0.0f;
    ROLLED for (u32 first = 0; first < chosen; first += MIX_BATCH) {
        // Past the last choice, it is read again and dropped.
        Pairing pairs[MIX_BATCH];
        Quad results[MIX_BATCH];
        UNROLL for (u32 i = 0; i < MIX_BATCH; i++) pairs[i] = own[min(first + i, chosen - 1)];
        if (args.owners.ranks > 0) {
            UNROLL for (u32 i = 0; i < MIX_BATCH; i++) {
                const u32 owner = pairs[i].expert * args.owners.ranks / args.owners.experts;
                pairs[i].seat = owner * args.owners.pairs + at.row * chosen + min(first + i, chosen - 1);
            }
        }
        common = read_projection(args.common, at.row, column), gate = read_value(args.gate, at.row, 0);
        UNROLL for (u32 i = 0; i < MIX_BATCH; i++) results[i] = load_quad(columns + u64(pairs[i].seat) * width);
        UNROLL for (u32 i = 0; i < MIX_BATCH; i++) {
            if (first + i >= chosen) break;
            const Quad result = change_basis(results[i], args.bases, pairs[i].expert, column, at, true);
            UNROLL for (u32 j = 0; j < 4; j++) sum.v[j] = fma(pairs[i].weight, result.v[j], sum.v[j]);
        }
    }
    const float opening = args.gate.slices > 0 ? sigmoid(gate) : 1.0f;
    UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = fma(opening, common.v[i], sum.v[i]);
    *(DEVICE Quad*)(args.out + u64(at.row) * width + column) = sum;
}
