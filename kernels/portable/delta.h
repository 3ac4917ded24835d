// The gated delta rule, Kimi's and Mamba-2's, which share all but a step's arithmetic.
//
// A block holds 32 values of one head of one sequence in registers, and takes the plan's steps in order: the drafts to
// replay, the settled rows, and then the new drafts. Every step is the same arithmetic. Further blocks settle the
// history of the convolution before it.
#pragma once

struct Step {
    u32 source;
    // Where a draft's inputs are kept.
    u32 keep;
    // The level that the state is read from before the step and written to after it. Level 0 is the sequence's own.
    u32 load, save;
};

// In place of a level to save to: nothing follows from this step, so it leaves the state as it was.
#define LEAF 0xfffffffeu

#define DELTA_THREADS 128u
#define DELTA_VALUES 32u
// A thread has two values, and shares their keys with every `TEAMS`th lane. Neighbours then read the same quad, which
// halves what a load from shared memory takes.
#define KEY_LANES 8u
#define TEAMS (LANES / KEY_LANES)
// Plain steps that are unrolled together. With more, a multiprocessor has registers for fewer blocks.
#define DELTA_BATCH 2u
#define DELTA_LEVELS 8u

template <u32 DIM, Rule RULE> struct Staged {
    // Kimi's decays follow its key.
    Quad query[DIM / 4], key[(RULE == KIMI ? 2 : 1) * DIM / 4], value[DELTA_VALUES / 4], rates;
    Step step;
};

// The steps whose inputs are copied together, while the tile before them is taken.
template <u32 DIM, Rule RULE> struct Tiles {
    enum : u32 { STEPS = 2 * 16 * sizeof(Staged<DIM, RULE>) <= LOCAL_BYTES ? 16 : 8 };
    Staged<DIM, RULE> steps[2 * STEPS];
};

// A lane's quads of a key, a query or one value's state: every `KEY_LANES`th.
template <u32 DIM> struct Share {
    Quad of[DIM / 4 / KEY_LANES];
};

#define EACH_QUAD(q) UNROLL for (u32 q = 0; q < DIM / 4 / KEY_LANES; q++)

INLINE float key_sum(float sum) {
    UNROLL for (u32 mask = LANES / 2; mask >= TEAMS; mask /= 2) sum += shuffle_xor(sum, mask);
    return sum;
}

// Where a block's part of a step lies. A kept draft has no query, and its key stands in.
struct StepInputs {
    DEVICE float *query, *key, *value, *rates;
};

// Moves a block's part of a step, to shared memory and from there to where drafts are kept. `COPY_LANES` lanes take
// the step in each `seat` of a tile.
template <u32 DIM, Rule RULE> struct Stager {
    enum : u32 { COPY_LANES = DELTA_THREADS / Tiles<DIM, RULE>::STEPS };
    u32 seat, lane, head, key, value;
    // Whether this block keeps the head's rates for all blocks, and its key.
    bool keeps_rates, keeps_key;

    METHOD Stager(ARGUMENT const RecurArgs& args, Place at) {
        const u32 group = args.value_heads / args.key_heads;
        seat = at.thread_id / COPY_LANES, lane = at.thread_id % COPY_LANES;
        value = at.part * DELTA_VALUES, head = value / args.value_dim, key = head / group * DIM;
        keeps_rates = value == head * args.value_dim, keeps_key = keeps_rates && head % group == 0;
    }

    METHOD StepInputs inputs_of(ARGUMENT const RecurArgs& args, u32 source) const {
        const u32 keys = args.key_heads * DIM, values = args.value_heads * args.value_dim;
        const u64 index = source & SOURCE_INDEX;
        if (source >> SOURCE_SHIFT == FROM_KEPT) {
            DEVICE float* kept = args.kept + index * (keys + values + rates_width(args, RULE));
            return StepInputs{kept + key, kept + key, kept + keys + value, kept + keys + values};
        }
        DEVICE float* row = args.input + index * (2 * keys + values);
        DEVICE float* own = row + (RULE == MAMBA ? values : keys) + key;
        return StepInputs{RULE == MAMBA ? own + keys : own - keys, own, row + (RULE == MAMBA ? 0 : 2 * keys) + value,
                          args.rates + index * rates_width(args, RULE)};
    }

    METHOD void fetch(ARGUMENT const RecurArgs& args, Step step, LOCAL Staged<DIM, RULE>& to) const {
        const StepInputs from = inputs_of(args, step.source);
        UNROLL for (u32 first = 0; first < DIM / 4; first += COPY_LANES) {
            const u32 q = first + lane;
            if (DIM / 4 < COPY_LANES && q >= DIM / 4) break;
            start_copy(to.query + q, from.query + 4 * q), start_copy(to.key + q, from.key + 4 * q);
            if (RULE == KIMI) start_copy(to.key + DIM / 4 + q, from.rates + 4 * (args.value_heads + q) + key);
        }
        if (lane < DELTA_VALUES / 4) start_copy(to.value + lane, from.value + 4 * lane);
        if (lane == 0) start_copy(&to.rates, from.rates + 4 * head), to.step = step;
    }

    METHOD void keep(ARGUMENT const RecurArgs& args, LOCAL const Staged<DIM, RULE>& from) const {
        const StepInputs to = inputs_of(args, FROM_KEPT << SOURCE_SHIFT | from.step.keep);
        if (lane < DELTA_VALUES / 4) ((DEVICE Quad*)to.value)[lane] = from.value[lane];
        if (lane == 0 && keeps_rates) ((DEVICE Quad*)to.rates)[head] = from.rates;
        if (!keeps_key) return;
        ROLLED for (u32 q = lane; q < DIM / 4; q += COPY_LANES) {
            ((DEVICE Quad*)to.key)[q] = from.key[q];
            if (RULE == KIMI) ((DEVICE Quad*)(to.rates + key))[args.value_heads + q] = from.key[DIM / 4 + q];
        }
    }
};

// A lane's part of the product of one value's state with a key or a query.
template <u32 DIM> INLINE float recall(const THREAD Share<DIM>& state, const THREAD Share<DIM>& vector) {
    float sums[2] = {};
    EACH_QUAD(q) {
        UNROLL for (u32 i = 0; i < 4; i++) sums[i % 2] = fma(state.of[q].v[i], vector.of[q].v[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
}

template <u32 DIM>
INLINE Share<DIM> updated(Share<DIM> state, float alpha, float change, const THREAD Share<DIM>& key) {
    UNROLL for (u32 i = 0; i < DIM / KEY_LANES; i++) {
        state.of[i / 4].v[i % 4] = fma(change, key.of[i / 4].v[i % 4], alpha * state.of[i / 4].v[i % 4]);
    }
    return state;
}

// A step's two outputs, which wait to be summed over the lanes until the next step has shuffles to wait for anyway.
struct Outputs {
    float parts[2], value;
    u32 source;
};

// A thread's two values. A step also writes the `outputs` of the step before, and leaves its own there.
template <u32 DIM, Rule RULE> struct Stepper {
    Share<DIM> state[2];
    Outputs outputs;
    DEVICE float* column;
    // It writes the outputs of sources under the last of these: of all rows, or of none.
    u32 stride, team, key_lane, written_sources;
    float skip;

    METHOD void take(LOCAL const Staged<DIM, RULE>& inputs, bool is_leaf) {
        Share<DIM> key, query;
        EACH_QUAD(q) key.of[q] = inputs.key[q * KEY_LANES + key_lane];
        EACH_QUAD(q) query.of[q] = inputs.query[q * KEY_LANES + key_lane];
        const float alpha = RULE == KIMI ? 1.0f : inputs.rates.v[0], beta = inputs.rates.v[1];
        Share<DIM> before[2] = {state[0], state[1]};
        if (RULE == KIMI) {
            EACH_QUAD(q) {
                const Quad decays = inputs.key[DIM / 4 + q * KEY_LANES + key_lane];
                UNROLL for (u32 i = 0; i < 8; i++) before[i / 4].of[q].v[i % 4] *= decays.v[i % 4];
            }
        }
        float value[2], change[2];
        UNROLL for (u32 v = 0; v < 2; v++) value[v] = inputs.value[team / 2].v[team % 2 * 2 + v];
        UNROLL for (u32 v = 0; v < 2; v++) change[v] = RULE == MAMBA ? 0.0f : recall(before[v], key);
        // The three sums over the lanes take turns, so that each waits for its shuffles while the others' run.
        const bool later = key_lane >= KEY_LANES / 2;
        float sum = later ? outputs.parts[1] : outputs.parts[0];
        UNROLL for (u32 mask = LANES / 2; mask >= TEAMS; mask /= 2) {
            if (RULE != MAMBA) change[0] += shuffle_xor(change[0], mask), change[1] += shuffle_xor(change[1], mask);
            sum += shuffle_xor(mask < LANES / 2 ? sum : later ? outputs.parts[0] : outputs.parts[1], mask);
        }
        write(sum);
        UNROLL for (u32 v = 0; v < 2; v++) {
            change[v] = beta * (RULE == MAMBA ? value[v] : fma(change[v], -alpha, value[v]));
        }

        outputs.value = later ? value[1] : value[0], outputs.source = inputs.step.source;
        UNROLL for (u32 v = 0; v < 2; v++) {
            const Share<DIM> after = updated(before[v], alpha, change[v], key);
            outputs.parts[v] = recall(after, query);
            if (!is_leaf) state[v] = after;
        }
    }

    // The first half of the lanes has the `sum` of the first output.
    METHOD void write(float sum) const {
        const float out = RULE == MAMBA ? fma(skip, outputs.value, sum) : sum;
        store_if(outputs.source < written_sources, column + outputs.source * stride, out);
    }

    METHOD void finish() const {
        const float first = key_sum(outputs.parts[0]), second = key_sum(outputs.parts[1]);
        write(key_lane < KEY_LANES / 2 ? first : second);
    }
};

template <u32 DIM, Rule RULE>
INLINE void recur(ARGUMENT const RecurArgs& args, Place at, LOCAL Staged<DIM, RULE>* tiles) {
    constexpr u32 QUADS = DIM / 4 / KEY_LANES, TILE = Tiles<DIM, RULE>::STEPS;
    static_assert(2 * DELTA_THREADS == KEY_LANES * DELTA_VALUES && 8 * TILE <= DELTA_THREADS, "the lanes' shares");
    if (at.row >= args.plan->sequences) return;
    const Course course = plan_section<Course>(args.plan, args.plan->sequences_at)[at.row];
    const u32 values = args.value_heads * args.value_dim;
    if (at.part * DELTA_VALUES >= values) {
        const u32 quad = (at.part - values / DELTA_VALUES) * DELTA_THREADS + at.thread_id;
        return settle_history(args.convolution, args.plan, course.last_settled, 4 * quad);
    }
    DEVICE const Step* steps = plan_section<Step>(args.plan, args.plan->steps_at) + course.first_step;
    const u32 team = at.warp() * TEAMS + at.lane() % TEAMS, key_lane = at.lane() / TEAMS;
    DEVICE Quad* own = args.state + (u64(course.home) * values + at.part * DELTA_VALUES) * (DIM / 4) + at.thread_id;
    DEVICE float* column = args.out + at.part * DELTA_VALUES + 2 * team + key_lane / (KEY_LANES / 2);
    const u32 written = key_lane % (KEY_LANES / 2) == 0 ? SOURCE_INDEX : 0;

    // Only an earlier pass wrote the state, so it is fetched while the kernels before this one run.
    Stepper<DIM, RULE> stepper{{}, {{0.0f, 0.0f}, 0.0f, NONE}, column, values, team, key_lane, written, 0.0f};
    THREAD Share<DIM>* state = stepper.state;
    Share<DIM> levels[DELTA_LEVELS][2];
    if (!course.fresh) {
        UNROLL for (u32 q = 0; q < 2 * QUADS; q++) state[q / QUADS].of[q % QUADS] = own[q * DELTA_THREADS];
    }
    const Stager<DIM, RULE> stager(args, at);
    const u32 seat = stager.seat;
    const Step opening = steps[min(seat, course.steps - 1)];
    Step upcoming = steps[min(TILE + seat, course.steps - 1)];
    if (RULE == MAMBA) stepper.skip = args.skips[stager.head];
    await_inputs();

    if (seat < course.steps) stager.fetch(args, opening, tiles[seat]);
    ROLLED for (u32 first = 0; first < course.steps; first += TILE) {
        const u32 count = min(TILE, course.steps - first), next = first + TILE + seat;
        LOCAL const Staged<DIM, RULE>* tile = tiles + first % (2 * TILE);
        await_copies();
        block_barrier();
        if (next < course.steps) stager.fetch(args, upcoming, tiles[next % (2 * TILE)]);
        upcoming = steps[min(next + TILE, course.steps - 1)];
        if (seat < count && tile[seat].step.keep != NONE) stager.keep(args, tile[seat]);

        // With no branch between them, the steps of a prompt overlap.
        u32 s = 0;
        ROLLED for (; s < TILE && first + s + DELTA_BATCH <= course.plain_steps; s += DELTA_BATCH) {
            UNROLL for (u32 i = 0; i < DELTA_BATCH; i++) stepper.take(tile[s + i], false);
        }
        if (s == count) continue;
        Step step = tile[s].step;
        ROLLED for (; s < count; s++) {
            if (step.load <= DELTA_LEVELS) {
                if (step.load == 0) {
                    UNROLL for (u32 q = 0; q < 2 * QUADS; q++) state[q / QUADS].of[q % QUADS] = own[q * DELTA_THREADS];
                } else {
                    UNROLL for (u32 v = 0; v < 2; v++) state[v] = levels[step.load - 1][v];
                }
            }
            const u32 save = step.save;
            step = tile[min(s + 1, count - 1)].step;
            if (save == LEAF) {
                stepper.take(tile[s], true);
                continue;
            }
            stepper.take(tile[s], false);
            if (save <= DELTA_LEVELS) {
                if (save == 0) {
                    UNROLL for (u32 q = 0; q < 2 * QUADS; q++) own[q * DELTA_THREADS] = state[q / QUADS].of[q % QUADS];
                } else {
                    UNROLL for (u32 v = 0; v < 2; v++) levels[save - 1][v] = state[v];
                }
            }
        }
    }
    stepper.finish();
}

#define RECUR(name, DIM, RULE)                                                                    \
    using name##_tiles = Tiles<DIM, RULE>;                                                        \
    KERNEL_SHARING(name, RecurArgs, FITTING(RULE == KIMI ? 3 : 4, DELTA_THREADS), name##_tiles) { \
        recur<DIM, RULE>(args, at, shared.steps);                                                 \
    }

RECUR(delta_rule_32, 32, DELTA)
RECUR(delta_rule_64, 64, DELTA)
RECUR(delta_rule_128, 128, DELTA)
RECUR(kimi_32, 32, KIMI)
RECUR(kimi_64, 64, KIMI)
RECUR(kimi_128, 128, KIMI)
RECUR(mamba_32, 32, MAMBA)
RECUR(mamba_64, 64, MAMBA)
RECUR(mamba_128, 128, MAMBA)
