//! The vectors of a program, and where their values come from.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::{Part, Program, VectorId};
use crate::checkpoint::{Trellis, Weights};
use crate::sampling::mix;

#[derive(Clone, Debug, PartialEq)]
pub struct VectorSpec {
    pub len: usize,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// `offset` is added to each stored value, which is then multiplied by `factor`.
    Tensor {
        name: String,
        offset: f32,
        factor: f32,
    },
    /// A tensor of gains, until the program's witnesses have told its offset.
    Gain(String),
    /// Tensors of one length, one after another.
    Joined(Vec<String>),
    /// A tensor of integers, each of which names one of so many `experts`.
    Choices {
        name: String,
        experts: usize,
    },
    /// Those of the rotated basis of each part's inputs in turn, with zeros for its padding.
    InputScales(Vec<Part>),
    OutputScales(Vec<Part>),
    /// A vector of the target's, which goes with a matrix that its drafter borrows.
    Lender(VectorId),
    /// A rank's values of another.
    Portion {
        whole: Box<VectorSpec>,
        runs: Vec<Range<usize>>,
    },
}

impl VectorSpec {
    pub fn read(&self, weights: &dyn Weights) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.len);
        match &self.source {
            Source::Tensor { name, offset, factor } => {
                values.extend(weights.vector(name, self.len)?.into_iter().map(|value| (value + offset) * factor));
            }
            Source::Gain(name) => values = weights.vector(name, self.len)?,
            Source::Joined(names) => {
                for name in names {
                    values.extend(weights.vector(name, self.len / names.len())?);
                }
            }
            &Source::Choices { ref name, experts } => {
                let made_up = || (0..self.len as u64).map(|at| mix(at) % experts as u64).collect();
                let choices = weights.integers(name, self.len)?.unwrap_or_else(made_up);
                ensure!(choices.iter().all(|&choice| choice < experts as u64), "{name} names an expert past the last");
                values.extend(choices.into_iter().map(|choice| choice as f32));
            }
            Source::InputScales(parts) => {
                for Part { module, shape, .. } in parts {
                    values.extend(scales(weights, &format!("{module}.suh"), shape.inputs)?);
                }
            }
            Source::OutputScales(parts) => {
                for part in parts {
                    let stored = scales(weights, &format!("{}.svh", part.module), part.shape.outputs)?;
                    values.extend((0..stored.len()).map(|output| stored[part.stored_at(output)]));
                }
            }
            Source::Portion { whole, runs } => {
                let whole = whole.read(weights)?;
                values.extend(runs.iter().flat_map(|run| &whole[run.clone()]));
            }
            Source::Lender(_) => bail!("a drafter needs its target"),
        }
        Ok(values)
    }

    pub fn lender(&self) -> Option<VectorId> {
        if let Source::Lender(id) = self.source { Some(id) } else { None }
    }
}

impl Program {
    /// Gives each [`Source::Gain`] its offset. Trained gains lie near one, so those that are stored less one lie near
    /// zero.
    pub(super) fn offset_gains(&mut self, weights: &dyn Weights) -> Result<()> {
        let witnesses = std::mem::take(&mut self.witnesses).into_iter().map(|id| self.vectors[id.0].read(weights));
        let means = witnesses.map(|values| values.map(|it| it.iter().sum::<f32>() / it.len() as f32));
        let mut means = means.collect::<Result<Vec<_>>>()?;
        means.sort_by(f32::total_cmp);
        let Some(&median) = means.get(means.len() / 2) else { return Ok(()) };
        let offset = match (median, means.iter().filter(|&&mean| mean > 0.5).count() as f32 / means.len() as f32) {
            (0.75..=1.5, 0.9..) => 0.0,
            (-0.5..=0.25, ..=0.1) => 1.0,
            _ => bail!(
                "the gains of its norms average {median:.2}, which does not tell whether they are stored as they are, \
                 near 1, or less one, near 0"
            ),
        };
        for VectorSpec { source, .. } in &mut self.vectors {
            if let Source::Gain(name) = source {
                *source = Source::Tensor { name: std::mem::take(name), offset, factor: 1.0 };
            }
        }
        Ok(())
    }
}

/// A converter quantises the zeros that it pads with, so only their scales can keep them zero.
fn scales(weights: &dyn Weights, name: &str, len: usize) -> Result<Vec<f32>> {
    let mut values = weights.vector(name, len.next_multiple_of(Trellis::BLOCK))?;
    values[len..].fill(0.0);
    ensure!(values.iter().all(|value| value.is_finite()), "{name} holds a scale that is infinite or NaN");
    Ok(values)
}
