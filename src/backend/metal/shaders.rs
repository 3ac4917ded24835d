//! The shaders' source, joined into libraries, and their kernels compiled for one GPU.

use anyhow::Result;
use rayon::prelude::*;

use super::driver::{Library, Pipeline};
use crate::backend::gpu::{BraidedKernels, PagedKernels, PortableKernels, sizes};
use crate::checkpoint::{AFFINE_BITS, Float, Format};
use crate::program::KvType;

/// The rows of each narrow matmul.
pub const NARROW_ROWS: [usize; 4] = [8, 16, 24, 32];
/// And of each for experts.
pub const ROUTED_ROWS: [usize; 2] = [8, 16];
/// In the order of their numbers in kernels/metal/formats.metal.
pub const FLOATS: [Float; 3] = [Float::Bf16, Float::F16, Float::F32];

/// Files of kernels/ as one text. The compiler's messages name the file and the line.
macro_rules! joined {
    ($($path:literal),*) => {
        concat!($("#line 1 \"kernels/", $path, "\"\n", include_str!(concat!("../../../kernels/", $path))),*)
    };
}

const COMMON: &str = joined!("metal/prelude.metal", "portable/layout.h", "portable/math.h", "metal/fragments.metal");
const ROWWISE: &str = joined!(
    "portable/columns.h",
    "portable/hadamard.h",
    "portable/stripe.h",
    "portable/attached.h",
    "portable/bandwidth.h",
    "portable/copy.h",
    "portable/norm.h",
    "portable/rotate.h",
    "portable/glu.h",
    "portable/map.h",
    "portable/sandwich.h",
    "portable/history.h",
    "portable/ready.h",
    "portable/delta.h",
    "portable/gated_norm.h",
    "portable/select.h",
    "portable/draw.h",
    "portable/experts.h",
    "portable/steer.h",
    "portable/score.h"
);
const BF16_PAGES: &str = joined!("portable/bf16.h", "metal/bf16.metal");
const PACKED_PAGES: &str = joined!("portable/packed.h", "metal/packed.metal");
const ATTENTION: &str =
    joined!("portable/softmax.h", "portable/spans.h", "portable/rope.h", "portable/merge.h", "metal/attention.metal");
const BRAIDED: &str = joined!(
    "portable/select.h",
    "portable/softmax.h",
    "portable/spans.h",
    "portable/columns.h",
    "portable/latent.h",
    "portable/notes.h",
    "portable/stripe.h",
    "portable/groups.h",
    "portable/heads.h",
    "portable/lists.h",
    "portable/streams.h",
    "portable/ngrams.h",
    "portable/pools.h",
    "metal/bf16.metal",
    "metal/attention.metal"
);
const FORMATS: &str = joined!("portable/minifloat.h", "metal/formats.metal");
const TRELLIS: &str = joined!("portable/trellis.h", "metal/trellis.metal");
const MATMUL: &str = joined!("metal/matmul.metal");
const EMBED: &str = joined!("metal/embed.metal");

/// Each file comes once, and a compiler warns of a guard in its main file.
fn library(parts: &[&str]) -> String {
    [COMMON, &parts.concat()].concat().replace("#pragma once", "")
}

pub fn portable_source() -> String {
    library(&[ROWWISE])
}

pub fn braided_source() -> String {
    library(&[BRAIDED])
}

/// For bf16 keys and values, and for packed ones.
pub fn paged_sources() -> Vec<String> {
    [BF16_PAGES, PACKED_PAGES].map(|pages| library(&[pages, ATTENTION])).into()
}

/// For each of [`FLOATS`], for each of [`AFFINE_BITS`], for minifloats of 4 and of 8 bits, and for a trellis.
pub fn format_sources() -> Vec<String> {
    let dense = (0..FLOATS.len()).map(|float| format!("Dense<{float}>"));
    let formats = dense.chain(AFFINE_BITS.map(|bits| format!("Affine<{bits}>")));
    let formats = formats.chain([4, 8].map(|bits| format!("Minifloat<{bits}>")));
    let tables = formats.map(|format| library(&[&format!("#define FORMAT {format}\n"), FORMATS, MATMUL, EMBED]));
    tables.chain([library(&["#define FORMAT Trellis\n", FORMATS, TRELLIS, MATMUL])]).collect()
}

pub struct Shaders {
    pub portable: PortableKernels<Pipeline>,
    pub braided: BraidedKernels<Pipeline>,
    paged: Vec<PagedKernels<Pipeline>>,
    formats: Vec<FormatKernels>,
}

pub struct FormatKernels {
    /// A trellis is never a table.
    pub embed: Option<Pipeline>,
    /// For each of [`NARROW_ROWS`].
    pub narrow: Vec<Pipeline>,
    pub wide: Pipeline,
    /// For each of [`ROUTED_ROWS`].
    pub routed: Vec<Pipeline>,
}

impl Shaders {
    /// The libraries are compiled side by side.
    pub fn compile(compile: impl Fn(String) -> Result<Library> + Sync) -> Result<Self> {
        let portable = || {
            let library = compile(portable_source())?;
            PortableKernels::find(|name| library.pipeline(name))
        };
        let braided = || {
            let library = compile(braided_source())?;
            BraidedKernels::find(|name| library.pipeline(name))
        };
        let paged = paged_sources().into_par_iter().map(|source| {
            let library = compile(source)?;
            PagedKernels::find(|name| library.pipeline(name), |name| library.pipeline(name))
        });
        let formats = format_sources().into_par_iter().map(|source| {
            let embeds = source.ends_with(EMBED);
            FormatKernels::find(&compile(source)?, embeds)
        });
        let ((portable, braided), (paged, formats)) = rayon::join(
            || rayon::join(portable, braided),
            || rayon::join(|| paged.collect::<Result<_>>(), || formats.collect::<Result<_>>()),
        );
        Ok(Self { portable: portable?, braided: braided?, paged: paged?, formats: formats? })
    }

    pub fn paged(&self, stored: KvType) -> &PagedKernels<Pipeline> {
        &self.paged[usize::from(stored.is_packed())]
    }

    pub fn format(&self, format: Format) -> &FormatKernels {
        &self.formats[match format {
            Format::Dense(float) => float_number(float),
            Format::Affine { bits, .. } => FLOATS.len() + AFFINE_BITS.iter().filter(|&&fewer| fewer < bits).count(),
            Format::Minifloat(mini) => FLOATS.len() + AFFINE_BITS.len() + mini.bits() / 8,
            Format::Trellis(_) => self.formats.len() - 1,
        }]
    }
}

impl FormatKernels {
    fn find(library: &Library, embeds: bool) -> Result<Self> {
        let named = |name: &str| library.pipeline(name);
        let (narrow, routed) = (sizes("matmul", &NARROW_ROWS, named)?, sizes("routed", &ROUTED_ROWS, named)?);
        let embed = embeds.then(|| library.pipeline("embed")).transpose()?;
        Ok(Self { embed, narrow, wide: library.pipeline("matmul_wide")?, routed })
    }
}

pub fn float_number(float: Float) -> usize {
    FLOATS.iter().take_while(|&&earlier| earlier != float).count()
}
