//! Minifloat matrices among a checkpoint's tensors, whose names, types and shapes tell the format.
//!
//! | Producer | Codes | Scales | Factors |
//! | --- | --- | --- | --- |
//! | ModelOpt's NVFP4 | `weight` | `weight_scale` | `weight_scale_2` |
//! | compressed-tensors' NVFP4 | `weight_packed` | `weight_scale` | 1 / `weight_global_scale` |
//! | FP8 by tensor or output | `weight` | | `weight_scale` |
//! | Block FP8 and MXFP8 | `weight` | `weight_scale` or `weight_scale_inv`, which multiplies too | |
//! | DeepSeek's block FP8, and its MXFP4 in I8 | `weight` | `scale` | |
//! | MLX | `weight` | `scales` | any `global_scale` / 2688 |

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use safetensors::Dtype;

use super::{Reading, Stored};
use crate::checkpoint::scheme::{Scheme, unsupported};
use crate::checkpoint::{Format, InputScale, Matrix, Minifloat, Scaling, Shape, Weights};

/// The largest E2M1 code under the largest E4M3 scale.
const NVFP4_RANGE: f64 = 6.0 * 448.0;

/// The names of a matrix's tensors, whose types and shapes have been checked.
pub struct Parts {
    pub format: Minifloat,
    codes: String,
    scales: String,
    factors: Option<Factors>,
    input_scale: Option<InputScale>,
}

struct Factors {
    name: String,
    from_stored: fn(f64) -> f64,
}

impl Stored {
    /// None if the module is not in such a format.
    pub(super) fn minifloat_parts(&self, module: &str, shape: Shape) -> Result<Option<Parts>> {
        let scales = ["weight_scale", "weight_scale_inv", "scale"].iter().find_map(|part| self.part(module, part));
        let parts = match (scales, self.part(module, "scales")) {
            (Some(scales), _) => self.scaled_parts(module, shape, scales)?,
            (None, Some(scales)) if self.tensors[&scales].dtype == Dtype::U8 => {
                self.mlx_parts(module, shape, scales)?
            }
            _ => return Ok(None),
        };
        if let Some(Factors { name, .. }) = &parts.factors {
            // Experts in a stack may each have their own.
            let (own, stack) = (&self.tensors[name].shape, &self.tensors[&parts.codes].shape);
            let count = own.iter().product();
            ensure!(
                [1, stack[0], shape.outputs].contains(&count),
                "{name} has the shape {own:?}, which is not a scale for all of {stack:?}, for each output or for \
                 each block of {0} by {0}",
                Scaling::BLOCK
            );
            self.float(name, own)?;
        }
        Ok(Some(parts))
    }

    pub(super) fn minifloat_matrix(&self, parts: &Parts, shape: Shape, reading: &Reading) -> Result<Matrix<'_>> {
        let (Parts { format, codes, scales, factors, input_scale }, outputs) = (parts, reading.outputs.clone());
        // Kernels would take these for ordinary numbers.
        let data = self.row_bytes(codes, shape.outputs, reading)?;
        ensure!(format.bits() == 4 || !any(&data, |code| code & 0x7f == 0x7f), "{codes} holds a NaN");
        let scales: Cow<[u8]> = match format.scaling() {
            Scaling::None => Cow::default(),
            Scaling::F32 => self.scales_by_output(scales, shape.inputs, outputs.clone())?.into(),
            scaling => {
                let least_unsound = if scaling == Scaling::E4m3 { 0x7f } else { 0xff };
                let own = self.row_bytes(scales, shape.outputs, reading)?;
                ensure!(!any(&own, |scale| scale >= least_unsound), "{scales} holds a scale that is negative or NaN");
                own
            }
        };
        let factors = match factors {
            Some(Factors { name, from_stored }) => {
                let sharing = shape.outputs / self.tensors[name].shape.iter().product::<usize>();
                self.finite(name, outputs.map(|output| output / sharing), *from_stored)?
            }
            None => vec![1.0; outputs.len()],
        };
        let shape = Shape { outputs: factors.len(), ..shape };
        Ok(Matrix {
            scales,
            factors,
            input_scale: *input_scale,
            ..Matrix::new(shape, Format::Minifloat(*format), data)
        })
    }

    fn scaled_parts(&self, module: &str, Shape { outputs, inputs }: Shape, scales: String) -> Result<Parts> {
        ensure!(
            self.scheme.as_ref().is_none_or(Scheme::has_scaled_layers),
            "{scales} is a scale of NVFP4 or FP8 weights, but config.json has no quantization settings for those"
        );
        if let Some(name) = ["pre_quant_scale", "weight_g_idx"].iter().find_map(|part| self.part(module, part)) {
            return Err(unsupported("smoothed or reordered").context(name));
        }
        let codes = self.part(module, "weight_packed").unwrap_or(format!("{module}.weight"));
        let (stored, grid) = (&self.tensors[&scales], [outputs, inputs].map(|size| size.div_ceil(Scaling::BLOCK)));
        let format = match (self.named(&codes)?.dtype, stored.dtype) {
            (Dtype::U8, Dtype::F8_E4M3) => Minifloat::Nvfp4,
            (Dtype::I8, Dtype::F8_E8M0) => Minifloat::Mxfp4,
            (Dtype::F8_E4M3, _) if stored.shape == grid || stored.shape == [grid[0], 1, grid[1], 1] => {
                Minifloat::BlockFp8
            }
            (Dtype::F8_E4M3, Dtype::U8 | Dtype::F8_E8M0) => Minifloat::Mxfp8,
            (Dtype::F8_E4M3, _) => Minifloat::Fp8,
            (own, other) => return Err(unsupported(&format!("{other}-scaled {own}")).context(codes)),
        };
        self.tensor(&codes, &[outputs, inputs * format.bits() / 8])?;
        match format.scaling() {
            Scaling::F32 if stored.dtype == Dtype::F8_E8M0 => {}
            Scaling::None | Scaling::F32 => self.float(&scales, &stored.shape).map(drop)?,
            scaling => self.check_groups(&scales, Shape { outputs, inputs }, scaling)?,
        }
        let factors = match format {
            Minifloat::Fp8 => Some(Factors { name: scales.clone(), from_stored: |scale| scale }),
            Minifloat::Nvfp4 => Some(self.nvfp4_factors(module)?),
            _ => None,
        };
        Ok(Parts { format, codes, scales, factors, input_scale: self.input_scale(module, format) })
    }

    /// A layer that calibration never reached may have no sound scale, and then finds one for each row.
    fn input_scale(&self, module: &str, format: Minifloat) -> Option<InputScale> {
        let stored = self.part(module, "input_scale").filter(|_| format.may_narrow_inputs());
        let Some(name) = stored else {
            return self.scheme.as_ref()?.has_dynamic_inputs(format).then_some(InputScale::ByRow);
        };
        let sound =
            self.vector(&name, 1).ok().map(|values| values[0]).filter(|&scale| scale.is_normal() && scale > 0.0);
        Some(sound.map_or(InputScale::ByRow, InputScale::Static))
    }

    fn nvfp4_factors(&self, module: &str) -> Result<Factors> {
        let own = self.part(module, "weight_scale_2").map(|name| Factors { name, from_stored: |scale| scale });
        let inverse = self.part(module, "weight_global_scale").map(|name| Factors { name, from_stored: f64::recip });
        own.or(inverse).with_context(|| format!("{module} has neither weight_scale_2 nor weight_global_scale"))
    }

    fn mlx_parts(&self, module: &str, shape: Shape, scales: String) -> Result<Parts> {
        let codes = format!("{module}.weight");
        let format = match self.bits_and_group(module, shape.inputs) {
            (4, 16) => Minifloat::Nvfp4,
            (4, 32) => Minifloat::Mxfp4,
            (8, 32) => Minifloat::Mxfp8,
            _ => bail!("the shapes of {module} are not those of mxfp4, mxfp8 or nvfp4 with {} inputs", shape.inputs),
        };
        self.check_words(&codes, shape, format.bits())?;
        self.check_groups(&scales, shape, format.scaling())?;
        let factors = self.part(module, "global_scale");
        let factors = factors.map(|name| Factors { name, from_stored: |largest| largest / NVFP4_RANGE });
        Ok(Parts { format, codes, scales, factors, input_scale: None })
    }

    fn check_groups(&self, scales: &str, Shape { outputs, inputs }: Shape, scaling: Scaling) -> Result<()> {
        let group = scaling.group();
        ensure!(inputs.is_multiple_of(group), "{scales} is for {inputs} inputs, which groups of {group} do not divide");
        self.tensor(scales, &[outputs, inputs / group]).map(drop)
    }

    /// Each output gets a copy of its blocks' scales, so that outputs can be stacked and reordered.
    fn scales_by_output(&self, name: &str, inputs: usize, outputs: Range<usize>) -> Result<Vec<u8>> {
        let (across, first) = (inputs.div_ceil(Scaling::BLOCK), outputs.start / Scaling::BLOCK);
        let grid = self.finite(name, first * across..outputs.end.div_ceil(Scaling::BLOCK) * across, |scale| scale)?;
        let rows = outputs.flat_map(|output| &grid[(output / Scaling::BLOCK - first) * across..][..across]);
        Ok(rows.flat_map(|&scale| (scale as f32).to_le_bytes()).collect())
    }

    /// Only those at `places`, since a pool of experts reads a few outputs at a time.
    fn finite(&self, name: &str, places: impl Iterator<Item = usize>, convert: fn(f64) -> f64) -> Result<Vec<f64>> {
        let (tensor, bytes) = (&self.tensors[name], self.bytes(name));
        let float = (tensor.dtype != Dtype::F8_E8M0).then(|| self.float(name, &tensor.shape)).transpose()?;
        let checked = places.map(|at| {
            let value = float.map_or_else(|| Scaling::E8m0.read(bytes, at), |float| float.read(bytes, at));
            let converted = convert(value.into());
            ensure!(value.is_finite() && (converted as f32).is_finite(), "{name} holds {value}, which is no scale");
            Ok(converted)
        });
        checked.collect()
    }
}

/// A piece is read to its end, which vectorises.
fn any(bytes: &[u8], test: impl Fn(u8) -> bool + Sync) -> bool {
    bytes.par_chunks(1 << 18).any(|piece| piece.iter().fold(false, |found, &byte| found | test(byte)))
}
