// The gated delta rule, Kimi's and Mamba-2's, which share all but a step's arithmetic.
//
// A block holds 32 values of one head of one sequence in registers, and takes the plan's steps in order: the drafts to
// replay, the settled rows, and then the new drafts. Every step is the same arithmetic.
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

struct DeltaArgs {
    DEVICE const Plan* plan;
    // Each row's queries, keys and values, or for Mamba-2 the other way round.
    DEVICE float* input;
    // Mamba-2 has `skips` in place of `beta`.
    Projection beta, decay;
    DEVICE const float* skips;
    DEVICE const float* log_rates;
    DEVICE const float* biases;
    // As [home][block][quad][thread].
    DEVICE Quad* state;
    // For each draft: its unit keys, its values, each head's rates in a quad, and Kimi's decays.
    DEVICE float* kept;
    DEVICE float* out;
    u32 key_heads, value_heads, value_dim;
    // The least logarithm of one of Kimi's decays. It has those, and biases, for each dimension of a key.
    float floor;
};

enum Rule { DELTA, KIMI, MAMBA };

#define DELTA_THREADS 128u
#define DELTA_VALUES 32u
// A thread has two values, and shares their keys with the lanes beside it.
#define KEY_LANES 8u
// Steps whose inputs are staged together, each by `KEY_LANES` lanes.
#define DELTA_TILE (DELTA_THREADS / KEY_LANES)
// Plain steps that are unrolled together. With more, a multiprocessor has registers for fewer blocks.
#define DELTA_BATCH 2u
#define DELTA_LEVELS 8u

template <u32 DIM, Rule RULE> struct Staged {
    // Kimi's decays follow its key.
    Quad query[DIM / 4], key[(RULE == KIMI ? 2 : 1) * DIM / 4], value[DELTA_VALUES / 4];
    Step step;
    float alpha, beta;
};

// A lane's quads of a key, a query or one value's state: every `KEY_LANES`th.
template <u32 DIM> struct Share {
    Quad of[DIM / 4 / KEY_LANES];
};

#define EACH_QUAD(q) UNROLL for (u32 q = 0; q < DIM / 4 / KEY_LANES; q++)

INLINE float key_sum(float sum) {
    UNROLL for (u32 mask = KEY_LANES / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
    return sum;
}

// What gives a vector this Euclidean `length`.
template <u32 DIM> INLINE float rescaling(const THREAD Share<DIM>& x, float length) {
    Quad squares = {};
    EACH_QUAD(q) squares.v[q] = add_squares(0.0f, x.of[q]);
    return length / sqrt(key_sum((squares.v[0] + squares.v[2]) + (squares.v[1] + squares.v[3])) + 1e-6f);
}

// What a thread knows of its block's head, and where its part of a step lies among the keys and among the values.
struct Head {
    u32 index, key, value;
    // Whether this block keeps the head's rates for all blocks, and its key.
    bool keeps_rates, keeps_key;
    float bias, rate, skip;
};

template <u32 DIM, Rule RULE> INLINE Head head_of(ARGUMENT const DeltaArgs& args, Place at) {
    const u32 first = at.part * DELTA_VALUES, index = first / args.value_dim, own = at.thread_id % KEY_LANES * 4;
    const u32 group = args.value_heads / args.key_heads, key_head = index / group;
    const bool opens = first == index * args.value_dim;
    return Head{index, key_head * DIM + own, first + own, opens, opens && index == key_head * group,
                args.biases[index], exact_exp(args.log_rates[index]), RULE == MAMBA ? args.skips[index] : 0.0f};
}

// A head's decay and write strength for one row.
template <Rule RULE> INLINE Quad rates_of(ARGUMENT const DeltaArgs& args, u32 row, Head head) {
    const float beta = RULE == MAMBA ? 0.0f : read_value(args.beta, row, head.index);
    if (RULE == KIMI) return Quad{{1.0f, sigmoid(beta), 0.0f, 0.0f}};
    const float decay = read_value(args.decay, row, head.index) + head.bias;
    const float alpha = exact_exp(-head.rate * coarse_softplus(decay));
    return Quad{{alpha, RULE == MAMBA ? softplus(decay) : sigmoid(beta), 0.0f, 0.0f}};
}

// Kimi's decays for four dimensions of one row.
INLINE Quad decays_of(ARGUMENT const DeltaArgs& args, u32 row, u32 column, Head head) {
    Quad x = read_projection(args.decay, row, column);
    const Quad bias = load_quad(args.biases + column);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = exact_exp(args.floor * sigmoid(head.rate * (x.v[i] + bias.v[i])));
    return x;
}

template <u32 DIM, Rule RULE> INLINE void warm_rates(ARGUMENT const DeltaArgs& args, u32 row, Head head) {
    DEVICE const float* decays = args.decay.values + u64(row) * args.decay.row_stride;
    if (RULE != MAMBA) warm_line(args.beta.values + u64(row) * args.beta.row_stride + head.index);
    if (RULE != KIMI) warm_line(decays + head.index);
    if (RULE == KIMI) {
        EACH_QUAD(q) warm_line(decays + head.key + 4 * KEY_LANES * q);
    }
}

// Where a lane's part of a step lies. A kept draft has no query, and its key stands in.
struct StepInputs {
    DEVICE float *query, *key, *value, *rates, *decays;
};

template <u32 DIM, Rule RULE> INLINE StepInputs kept_inputs(ARGUMENT const DeltaArgs& args, Head head, u32 draft) {
    const u32 keys = args.key_heads * DIM, values = args.value_heads * args.value_dim;
    const u32 common = keys + values + 4 * args.value_heads;
    DEVICE float* kept = args.kept + u64(draft) * (common + (RULE == KIMI ? keys : 0));
    DEVICE float* key = kept + head.key;
    return StepInputs{key, key, kept + keys + head.value, kept + keys + values + 4 * head.index, key + common};
}

template <u32 DIM, Rule RULE> INLINE StepInputs inputs_of(ARGUMENT const DeltaArgs& args, Head head, u32 source) {
    if (source >> SOURCE_SHIFT == FROM_KEPT) return kept_inputs<DIM, RULE>(args, head, source & SOURCE_INDEX);
    const u32 keys = args.key_heads * DIM, values = args.value_heads * args.value_dim;
    DEVICE float* row = args.input + u64(source) * (2 * keys + values);
    DEVICE float* key = row + (RULE == MAMBA ? values : keys) + head.key;
    DEVICE float* value = row + (RULE == MAMBA ? 0 : 2 * keys) + head.value;
    return StepInputs{RULE == MAMBA ? key + keys : key - keys, key, value, nullptr, nullptr};
}

// Stages a step, and keeps it if it is a draft. A warp takes four at once, and drops those that are not `wanted`.
template <u32 DIM, Rule RULE>
INLINE void stage(ARGUMENT const DeltaArgs& args, Place at, Head head, Step step, bool wanted,
                  LOCAL Staged<DIM, RULE>& to) {
    const StepInputs from = inputs_of<DIM, RULE>(args, head, step.source);
    const u32 key_lane = at.thread_id % KEY_LANES;
    const bool replayed = step.source >> SOURCE_SHIFT == FROM_KEPT;

    Share<DIM> query, key;
    EACH_QUAD(q) query.of[q] = load_quad(from.query + 4 * KEY_LANES * q);
    EACH_QUAD(q) key.of[q] = load_quad(from.key + 4 * KEY_LANES * q);
    const Quad value = load_quad(from.value);
    const Quad rates = replayed ? load_quad(from.rates) : rates_of<RULE>(args, step.source, head);
    if (RULE != MAMBA) {
        const float of_query = rescaling(query, 1.0f / sqrt(float(DIM))), of_key = rescaling(key, 1.0f);
        UNROLL for (u32 i = 0; i < DIM / KEY_LANES; i++) {
            query.of[i / 4].v[i % 4] *= of_query;
            key.of[i / 4].v[i % 4] *= replayed ? 1.0f : of_key;
        }
    }
    if (!wanted) return;

    EACH_QUAD(q) to.query[q * KEY_LANES + key_lane] = query.of[q], to.key[q * KEY_LANES + key_lane] = key.of[q];
    to.value[key_lane] = value;
    if (key_lane == 0) to.alpha = rates.v[0], to.beta = rates.v[1], to.step = step;
    Share<DIM> decays = {};
    if (RULE == KIMI) {
        EACH_QUAD(q) {
            const u32 offset = 4 * KEY_LANES * q;
            decays.of[q] =
                replayed ? load_quad(from.decays + offset) : decays_of(args, step.source, head.key + offset, head);
            to.key[DIM / 4 + q * KEY_LANES + key_lane] = decays.of[q];
        }
    }
    if (step.keep == NONE) return;
    const StepInputs kept = kept_inputs<DIM, RULE>(args, head, step.keep);
    *(DEVICE Quad*)kept.value = value;
    if (head.keeps_rates && key_lane == 0) *(DEVICE Quad*)kept.rates = rates;
    if (!head.keeps_key) return;
    EACH_QUAD(q) *(DEVICE Quad*)(kept.key + 4 * KEY_LANES * q) = key.of[q];
    if (RULE == KIMI) {
        EACH_QUAD(q) *(DEVICE Quad*)(kept.decays + 4 * KEY_LANES * q) = decays.of[q];
    }
}

// A lane's part of the product of one value's state with a key or a query.
template <u32 DIM> INLINE float recall(const THREAD Share<DIM>& state, const THREAD Share<DIM>& vector) {
    Quad sums = {};
    EACH_QUAD(q) {
        UNROLL for (u32 i = 0; i < 4; i++) sums.v[i] = fma(state.of[q].v[i], vector.of[q].v[i], sums.v[i]);
    }
    return (sums.v[0] + sums.v[1]) + (sums.v[2] + sums.v[3]);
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
    u32 stride, team, key_lane;
    float skip;

    METHOD void take(LOCAL const Staged<DIM, RULE>& inputs, bool is_leaf) {
        Share<DIM> key, query;
        EACH_QUAD(q) key.of[q] = inputs.key[q * KEY_LANES + key_lane];
        EACH_QUAD(q) query.of[q] = inputs.query[q * KEY_LANES + key_lane];
        const float alpha = RULE == KIMI ? 1.0f : inputs.alpha;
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
        UNROLL for (u32 mask = KEY_LANES / 2; mask > 0; mask /= 2) {
            if (RULE != MAMBA) change[0] += shuffle_xor(change[0], mask), change[1] += shuffle_xor(change[1], mask);
            sum += shuffle_xor(mask < KEY_LANES / 2 ? sum : later ? outputs.parts[0] : outputs.parts[1], mask);
        }
        write(sum);
        UNROLL for (u32 v = 0; v < 2; v++) {
            change[v] = inputs.beta * (RULE == MAMBA ? value[v] : fma(change[v], -alpha, value[v]));
        }

        outputs.value = later ? value[1] : value[0], outputs.source = inputs.step.source;
        if (is_leaf) {
            UNROLL for (u32 v = 0; v < 2; v++) {
                const Share<DIM> passing = updated(before[v], alpha, change[v], key);
                outputs.parts[v] = recall(passing, query);
            }
            return;
        }
        UNROLL for (u32 v = 0; v < 2; v++) {
            const Share<DIM> after = updated(before[v], alpha, change[v], key);
            state[v] = after, outputs.parts[v] = recall(after, query);
        }
    }

    // The first half of the lanes has the `sum` of the first output.
    METHOD void write(float sum) const {
        const float out = RULE == MAMBA ? fma(skip, outputs.value, sum) : sum;
        const bool is_wanted = outputs.source >> SOURCE_SHIFT == FROM_ROW && key_lane % (KEY_LANES / 2) == 0;
        store_if(is_wanted, column + u64(outputs.source) * stride, out);
    }

    METHOD void finish() const {
        const float first = key_sum(outputs.parts[0]), second = key_sum(outputs.parts[1]);
        write(key_lane < KEY_LANES / 2 ? first : second);
    }
};

template <u32 DIM, Rule RULE>
INLINE void recur(ARGUMENT const DeltaArgs& args, Place at, LOCAL Staged<DIM, RULE>* tile) {
    constexpr u32 QUADS = DIM / 4 / KEY_LANES;
    static_assert(QUADS <= 4 && 2 * DELTA_TILE == DELTA_VALUES && 4 * KEY_LANES == DELTA_VALUES, "the lanes' shares");
    if (at.row >= args.plan->sequences) return;
    const Course course = plan_section<Course>(args.plan, args.plan->sequences_at)[at.row];
    DEVICE const Step* steps = plan_section<Step>(args.plan, args.plan->steps_at) + course.first_step;
    const u32 values = args.value_heads * args.value_dim, team = at.thread_id / KEY_LANES;
    const u32 key_lane = at.thread_id % KEY_LANES, side = key_lane / (KEY_LANES / 2);
    DEVICE Quad* own = args.state + (u64(course.home) * values + at.part * DELTA_VALUES) * (DIM / 4) + at.thread_id;
    DEVICE float* column = args.out + at.part * DELTA_VALUES + 2 * team + side;

    // Only an earlier pass wrote the state, so it is fetched while the kernels before this one run.
    Stepper<DIM, RULE> stepper{{}, {{0.0f, 0.0f}, 0.0f, NONE}, column, values, team, key_lane, 0.0f};
    THREAD Share<DIM>* state = stepper.state;
    Share<DIM> levels[DELTA_LEVELS][2];
    if (!course.fresh) {
        UNROLL for (u32 q = 0; q < 2 * QUADS; q++) state[q / QUADS].of[q % QUADS] = own[q * DELTA_THREADS];
    }
    const Head head = head_of<DIM, RULE>(args, at);
    Step upcoming = steps[min(team, course.steps - 1)];
    stepper.skip = head.skip;
    await_inputs();

    for (u32 first = 0; first < course.steps; first += DELTA_TILE) {
        const u32 count = min(DELTA_TILE, course.steps - first);
        const Step staged = upcoming;
        upcoming = steps[min(first + DELTA_TILE + team, course.steps - 1)];
        block_barrier();
        if (at.warp() * (LANES / KEY_LANES) < count) {
            stage<DIM, RULE>(args, at, head, staged, team < count, tile[team]);
        }
        if (first + DELTA_TILE < course.steps) {
            const StepInputs next = inputs_of<DIM, RULE>(args, head, upcoming.source);
            warm_line(next.value);
            if (upcoming.source >> SOURCE_SHIFT == FROM_ROW) warm_rates<DIM, RULE>(args, upcoming.source, head);
            EACH_QUAD(q) warm_line(next.key + 4 * KEY_LANES * q), warm_line(next.query + 4 * KEY_LANES * q);
        }
        block_barrier();

        // With no branch between them, the steps of a prompt overlap.
        if (first + DELTA_TILE <= course.plain_steps) {
            ROLLED for (u32 s = 0; s < DELTA_TILE; s += DELTA_BATCH) {
                UNROLL for (u32 i = 0; i < DELTA_BATCH; i++) stepper.take(tile[s + i], false);
            }
            continue;
        }
        Step step = tile[0].step;
        ROLLED for (u32 s = 0; s < count; s++) {
            if (step.load <= DELTA_LEVELS) {
                if (step.load == 0) {
                    UNROLL for (u32 q = 0; q < 2 * QUADS; q++) state[q / QUADS].of[q % QUADS] = own[q * DELTA_THREADS];
                } else {
                    UNROLL for (u32 v = 0; v < 2; v++) state[v] = levels[step.load - 1][v];
                }
            }
            const u32 save = step.save;
            step = tile[min(s + 1, count - 1)].step;
            stepper.take(tile[s], save == LEAF);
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

#define RECUR(name, DIM, RULE)               \
    struct name##_tile {                     \
        Staged<DIM, RULE> steps[DELTA_TILE]; \
    };                                       \
    KERNEL_SHARING(name, DeltaArgs, DELTA_THREADS, name##_tile) { recur<DIM, RULE>(args, at, shared.steps); }

RECUR(delta_rule_32, 32, DELTA)
RECUR(delta_rule_64, 64, DELTA)
RECUR(delta_rule_128, 128, DELTA)
RECUR(kimi_32, 32, KIMI)
RECUR(kimi_64, 64, KIMI)
RECUR(kimi_128, 128, KIMI)
RECUR(mamba_32, 32, MAMBA)
RECUR(mamba_64, 64, MAMBA)
RECUR(mamba_128, 128, MAMBA)
