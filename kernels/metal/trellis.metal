// The unpacking step of EXL3, at any number of bits and with any codebook. A lane's quarter of a tile is one block.

struct Trellis {
    DEVICE const Words* rings;
    u32 row, pair_bits, codebook;

    INLINE bool has_factors() { return false; }
    INLINE u32 output_step() { return 8; }

    METHOD void open(Matrix matrix, u32 strip, u32 chunk, LaneSpot spot) {
        pair_bits = matrix.tile_length / 16;
        rings = tile_at(matrix, strip, chunk) + spot.quarter * 4 * pair_bits;
        row = spot.row;
        codebook = matrix.scale_type;
    }

    // Rounded to f16 by integers, as `bf16_bits` rounds.
    METHOD float value(u32 bits) const {
        const u32 word = scrambled(bits, codebook), pairs = (word & 0x00ff00ffu) + (word >> 8 & 0x00ff00ffu);
        const Pair halves = f16_pair(halves_of(word));
        const float of_bytes = value_of_bytes(BYTES_START + (pairs & 0xffffu) + (pairs >> 16));
        const u32 exact = bits_of(codebook == CODEBOOK_MUL1 ? of_bytes : halves.first + halves.second);
        return float_of((exact + 0xfffu + (exact >> 13 & 1u)) & ~0x1fffu);
    }

    METHOD Operands unpack(u32 step) const {
        Operands weights;
        UNROLL for (u32 side = 0; side < 2; side++) {
            const u32 place = 32 * row + step % 8 / 2 * 8 + 4 * side + step / 8 * 2 + step % 2;
            const u32 end = (place + 1) * pair_bits / 2, shift = (0u - end) % 32;
            const Words last = rings[ring_word(end, 0, pair_bits)], before = rings[ring_word(end, 1, pair_bits)];
            UNROLL for (u32 i = 0; i < 2; i++) {
                // Two shifts, since one by 32 would be one by nothing.
                weights.first.v[2 * i + side] = value(last.v[i] >> shift | before.v[i] << 1 << (31 - shift));
                weights.second.v[2 * i + side] = value(last.v[2 + i] >> shift | before.v[2 + i] << 1 << (31 - shift));
            }
        }
        return weights;
    }
};
