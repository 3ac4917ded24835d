// Paged attention, as partial results that portable/merge.h joins. portable/spans.h gives the order of its sums.
//
// A warp takes one key head of a span of up to 8 queries, and reads keys and values from their pages straight into the
// operands. So no warp waits for another, and a head needs no threadgroup memory. The sums of a head of 512 would not
// fit a warp's registers, so two warps each score its keys and mix half of its columns.

#define ATTEND_WARPS 4u
// A tile is this many groups of 8 keys, and lies in one page.
#define KEY_GROUPS 4u

// One key head of one span.
struct Source {
    State state;
    DEVICE const u32* tables;
    Span span;
    u32 head;

    // Past the span's end a slot may hold anything, so the last one is read again, and then given no weight.
    METHOD Entry entry(u32 wanted) const {
        const u32 position = min(wanted, span.end - 1);
        const u32 address = position < span.direct
                                ? tables[span.pages + position / PAGE_SLOTS] * PAGE_SLOTS + position % PAGE_SLOTS
                                : tables[span.detour + position - span.direct];
        return entry_at(state, address, head);
    }
};

INLINE bool is_seen(u32 position, Sight sight) { return sight.first <= position && position < sight.end; }

// A lane's part of one query's attention within one split: a quarter of the masses, and 8 of every 32 columns.
template <u32 DIM, u32 COLUMNS> struct Split {
    Pairs sums[COLUMNS / 32];
    Softmax softmax;
    u32 first_column;

    // The products with two keys of each group. A step takes one dimension in four.
    INLINE void score_tile(THREAD Pair* scores, const THREAD Source& source, u32 start, DEVICE const Words* query,
                           LaneSpot spot) {
        Entry entries[KEY_GROUPS][2];
        UNROLL for (u32 group = 0; group < KEY_GROUPS; group++) {
            const u32 position = start + 8 * group + 2 * spot.quarter;
            UNROLL for (u32 i = 0; i < 2; i++) entries[group][i] = source.entry(position + i);
            scores[group] = Pair{0.0f, 0.0f};
        }
        ROLLED for (u32 block = 0; block < DIM / 32; block++) {
            const Words own = query[4 * block + spot.quarter];
            const u32 column = 32 * block + 4 * spot.row;
            UNROLL for (u32 group = 0; group < KEY_GROUPS; group++) {
                const Quad early = entries[group][0].key(column), late = entries[group][1].key(column);
                UNROLL for (u32 step = 0; step < 4; step++) {
                    const Pair dimensions{bf16_at(own, step), bf16_at(own, 4 + step)};
                    scores[group] = multiply_add(dimensions, Pair{early.v[step], late.v[step]}, scores[group]);
                }
            }
        }
    }

    // Turns products into masses, and shrinks the sums so far to the same largest score. `position` is the first's.
    METHOD void weigh(THREAD Pair* scores, u32 position, Sight sight, float scale) {
        float largest = softmax.largest;
        UNROLL for (u32 group = 0; group < KEY_GROUPS; group++) {
            const u32 key = position + 8 * group;
            scores[group].first = is_seen(key, sight) ? scores[group].first * scale : -INFINITE;
            scores[group].second = is_seen(key + 1, sight) ? scores[group].second * scale : -INFINITE;
            largest = max(largest, max(scores[group].first, scores[group].second));
        }
        largest = row_max(largest);
        const float shrink = exact_exp(softmax.largest - largest);
        softmax = Softmax{largest, softmax.mass * shrink};
        UNROLL for (u32 group = 0; group < KEY_GROUPS; group++) {
            scores[group] = Pair{exact_exp(scores[group].first - largest), exact_exp(scores[group].second - largest)};
            softmax.mass += scores[group].first + scores[group].second;
        }
        UNROLL for (u32 block = 0; block < COLUMNS / 32; block++) {
            UNROLL for (u32 i = 0; i < 4; i++) sums[block].v[i].first *= shrink, sums[block].v[i].second *= shrink;
        }
    }

    METHOD void mix_values(const THREAD Pair* masses, const THREAD Source& source, u32 start, LaneSpot spot) {
        UNROLL for (u32 group = 0; group < KEY_GROUPS; group++) {
            const Entry entry = source.entry(start + 8 * group + spot.row);
            UNROLL for (u32 block = 0; block < COLUMNS / 32; block++) {
                const u32 column = first_column + 32 * block + 8 * spot.quarter;
                const Quad early = entry.value(column), late = entry.value(column + 4);
                UNROLL for (u32 i = 0; i < 4; i++) {
                    sums[block].v[i] = multiply_add(masses[group], Pair{early.v[i], late.v[i]}, sums[block].v[i]);
                }
            }
        }
    }

    // Joins the split to a query's partial, where the same lane left the span's earlier splits.
    METHOD void close(DEVICE float* partial, THREAD Softmax& running, bool is_first, LaneSpot spot) const {
        const Blend blend = join(running, softmax);
        UNROLL for (u32 index = 0; index < COLUMNS / 16; index++) {
            DEVICE float* columns = partial + first_column + index / 2 * 32 + 8 * spot.quarter + index % 2 * 4;
            Quad x = sums[index / 2].side(index % 2);
            if (!is_first) {
                const Quad before = load_quad(columns);
                UNROLL for (u32 i = 0; i < 4; i++) x.v[i] = blend.of(before.v[i], x.v[i]);
            }
            *(DEVICE Quad*)columns = x;
        }
        if (first_column == 0 && spot.quarter == 0) *(DEVICE Softmax*)(partial + DIM) = running;
    }
};

template <u32 DIM, u32 COLUMNS> INLINE void attend(ARGUMENT AttendArgs& args, Place at) {
    const u32 task = at.part * ATTEND_WARPS + at.warp(), head = at.row / (DIM / COLUMNS);
    if (task >= args.pass->spans) return;
    const Span span = section<Span>(args.pass, args.pass->spans_at)[task];
    const State state = args.state;
    const Source source{state, section<u32>(args.pass, args.pass->tables_at), span, head};

    // A lane past the span's last query repeats that one, and stores nothing.
    const LaneSpot spot = lane_spot(at.lane());
    const u32 index = span.first_query + min(spot.row, span.queries - 1), row_index = index / args.group;
    const u32 heads = state.heads * args.group, query_head = head * args.group + index % args.group;
    const Row row = rows_of(args.pass)[row_index];
    const Sight sight = sight_of(args, row);
    DEVICE const Words* query = (DEVICE const Words*)(args.query + u64(row_index * heads + query_head) * DIM);
    DEVICE float* partial = args.partials + u64((row.first_partial + span.partial) * heads + query_head) * (DIM + 4);

    // A tile that no query sees would change no bit.
    const u32 tile = 8 * KEY_GROUPS, first_seen = ~warp_max(~sight.first) / tile * tile;

    Softmax running{NO_SCORE, 0.0f};
    for (u32 first = span.start; first < span.end; first = split_end(args, first)) {
        Split<DIM, COLUMNS> split = {};
        split.softmax.largest = NO_SCORE;
        split.first_column = at.row % (DIM / COLUMNS) * COLUMNS;
        const u32 end = min(span.end, split_end(args, first));
        for (u32 start = max(first, first_seen); start < end; start += tile) {
            Pair scores[KEY_GROUPS];
            Split<DIM, COLUMNS>::score_tile(scores, source, start, query, spot);
            split.weigh(scores, start + 2 * spot.quarter, sight, args.scale);
            split.mix_values(scores, source, start, spot);
        }
        split.softmax.mass = row_sum(split.softmax.mass);
        if (spot.row < span.queries && first < row.horizon) split.close(partial, running, first == span.start, spot);
    }
}

KERNEL(attend_32, AttendArgs, ATTEND_WARPS * LANES) { attend<32, 32>(args, at); }
KERNEL(attend_64, AttendArgs, ATTEND_WARPS * LANES) { attend<64, 64>(args, at); }
KERNEL(attend_128, AttendArgs, ATTEND_WARPS * LANES) { attend<128, 128>(args, at); }
KERNEL(attend_256, AttendArgs, ATTEND_WARPS * LANES) { attend<256, 256>(args, at); }
KERNEL(attend_512, AttendArgs, ATTEND_WARPS * LANES) { attend<512, 256>(args, at); }
