//! What the ops for images mean.

use super::{Machine, Row, Values, opened};
use crate::program::{Bend, BufferId, Curve, Sum};

impl Machine<'_> {
    pub(super) fn given(&self, row: &Row, offset: usize, out: BufferId) -> Values {
        let mut all = self.pictures.iter().zip(&self.given);
        let Some((picture, values)) = all.find(|(picture, _)| picture.positions().contains(&row.position)) else {
            return row.buffers[out.0].clone();
        };
        let own = &values[(row.position - picture.start) * self.program.given_width() + offset..];
        own[..self.program.buffers[out.0].width].iter().map(|&value| value.into()).collect()
    }

    pub(super) fn sum(&self, op: &Sum, row: &Row) -> Values {
        let sums = row.view(op.input).iter().enumerate().map(|(at, x)| {
            let bias = op.bias.map_or(0.0, |bias| self.vectors[bias.0][at].into());
            x + op.delta.map_or(0.0, |delta| row.view(delta)[at]) + bias
        });
        let bent = sums.map(|x| match op.bend {
            Bend::None => x,
            Bend::TanhGelu => opened(Curve::GELU, x, 1.0),
            Bend::Gelu => x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)) / 2.0,
        });
        bent.collect()
    }

    pub(super) fn join(&self, at: usize, input: BufferId, out: BufferId) -> Values {
        let count = self.program.buffers[out.0].width / self.program.buffers[input.0].width;
        (0..count).rev().flat_map(|back| self.rows[at.saturating_sub(back)].buffers[input.0].clone()).collect()
    }
}
