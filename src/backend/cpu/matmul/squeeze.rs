//! bf16 panels in about three quarters of their bytes, with nothing lost. Decoding is bound by memory, so it gains that.
//!
//! Nearly all of a panel's weights lie within 16 binades of its largest, so their top bytes (the sign and seven bits of
//! exponent) take only 16 values. A *run* of eight inputs whose weights all do is stored *narrow*: a nibble for each top
//! byte, and then the low bytes. Any other run stays as it was. The panel keeps its place, and leaves its end unused.
//!
//! | Part | Holds |
//! | --- | --- |
//! | [`Header`] | [`MARK`], the bytes in use, and the top byte of each nibble |
//! | flags | a byte for each run, which is 1 if it is narrow |
//! | runs | three [`Words`] if narrow, or else four |

use bytemuck::{Pod, Zeroable};

use super::panels::PANEL;

/// Pairs of inputs in a run.
pub const RUN_PAIRS: usize = 4;
/// The first word of a squeezed panel. It is a tiny weight, which packing would have flushed to zero.
const MARK: u32 = 1;
const EVERY_BYTE: u32 = 0x0101_0101;
pub const LOW_BYTES: u32 = 0x00ff_00ff;

/// A word for each of a panel's outputs.
type Words = [u32; PANEL];
type Run = [Words; RUN_PAIRS];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    mark: u32,
    used: u32,
    tops: [u8; 16],
}

/// How a bf16 panel is stored. One that is not squeezed has no header, and no narrow run.
#[derive(Clone, Copy)]
pub struct Squeeze<'a> {
    pub tops: [u8; 16],
    flags: &'a [u8],
    pub runs: &'a [u8],
}

impl<'a> Squeeze<'a> {
    #[inline(always)]
    pub fn of(panel: &'a [u8]) -> Self {
        let Header { mark, used, tops } = bytemuck::pod_read_unaligned(&panel[..size_of::<Header>()]);
        let count = panel.len() / size_of::<Run>();
        match mark {
            MARK => {
                let flags = &panel[size_of::<Header>()..][..count];
                Self { tops, flags, runs: &panel[preamble_bytes(count)..used as usize] }
            }
            _ => Self { tops, flags: &[], runs: panel },
        }
    }

    #[inline(always)]
    pub fn is_narrow(&self, run: usize) -> bool {
        self.flags.get(run) == Some(&1)
    }

    /// One output's pairs of weights, in order. This is the definition of what the kernels read.
    pub fn pairs(self, lane: usize) -> impl Iterator<Item = u32> {
        let mut words = self.runs.chunks(size_of::<Words>()).map(move |it| u32::from_le_bytes(it.as_chunks().0[lane]));
        let runs = (0..).map_while(move |run| {
            let [first, second, third] = [words.next()?, words.next()?, words.next()?];
            if !self.is_narrow(run) {
                return Some([first, second, third, words.next()?]);
            }
            let [[a, b], [c, d]] = [(first, second), (first >> 4, third)].map(|(nibbles, lows)| {
                let tops = u32::from_le_bytes(nibbles.to_le_bytes().map(|it| self.tops[usize::from(it & 15)]));
                [tops & !LOW_BYTES | lows & LOW_BYTES, (tops & LOW_BYTES) << 8 | lows >> 8 & LOW_BYTES]
            });
            Some([a, b, c, d])
        });
        runs.flatten()
    }
}

/// Of the header and the flags, in whole [`Words`].
fn preamble_bytes(runs: usize) -> usize {
    (size_of::<Header>() + runs).next_multiple_of(size_of::<Words>())
}

/// Rewrites a finished panel, unless that would make it no shorter.
pub fn squeeze(panel: &mut [u8]) {
    let runs: &[Run] = bytemuck::cast_slice(panel);
    // Each weight with its sign cleared, as a number that every vector set can compare.
    let sizes = |run| bytemuck::cast_ref::<Run, [i16; 2 * RUN_PAIRS * PANEL]>(run).iter().map(|bits| bits & i16::MAX);
    let largest = runs.iter().map(|run| sizes(run).fold(0, i16::max)).fold(0, i16::max);
    let base = ((largest >> 8) as u8).saturating_sub(7);

    let mut squeezed = Vec::with_capacity(panel.len());
    squeezed.resize(preamble_bytes(runs.len()), 0);
    for (index, run) in runs.iter().enumerate() {
        if sizes(run).fold(i16::MAX, i16::min) >> 8 >= i16::from(base) {
            squeezed[size_of::<Header>() + index] = 1;
            squeezed.extend_from_slice(bytemuck::bytes_of(&narrow(run, base)));
        } else {
            squeezed.extend_from_slice(bytemuck::bytes_of(run));
        }
    }
    if squeezed.len() < panel.len() {
        let tops = std::array::from_fn(|nibble| (nibble as u8 & 8) << 4 | (base + nibble as u8 % 8));
        let header = Header { mark: MARK, used: squeezed.len() as u32, tops };
        squeezed[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
        panel[..squeezed.len()].copy_from_slice(&squeezed);
    }
}

/// The nibbles of all four pairs, then the low bytes of the first two, and of the last two.
fn narrow(run: &Run, base: u8) -> [Words; 3] {
    let mut narrow = [[0; PANEL]; 3];
    for (side, [first, second]) in run.as_chunks().0.iter().enumerate() {
        for lane in 0..PANEL {
            let tops = first[lane] & !LOW_BYTES | second[lane] >> 8 & LOW_BYTES;
            let (signs, steps) =
                (tops >> 4 & (8 * EVERY_BYTE), (tops & (0x7f * EVERY_BYTE)) - u32::from(base) * EVERY_BYTE);
            narrow[0][lane] |= (signs | steps) << (4 * side);
            narrow[1 + side][lane] = first[lane] & LOW_BYTES | (second[lane] & LOW_BYTES) << 8;
        }
    }
    narrow
}
