//! What each of a program's matmuls leaves, which fixes its order of summation.

use anyhow::Result;

use super::args::CHUNK;
use super::layout::MANY_OUTPUTS;
use super::{Layout, Product};
use crate::checkpoint::{Format, Weights};
use crate::program::{Collapse, MatrixSpec, Op, Program, Slicing, Streams, Summation, View};

/// One warp takes longer over so many inputs than four and a further kernel do.
const LONG_SUM: usize = 2048;

/// By matrix.
pub fn products(program: &Program) -> Vec<Product> {
    let mut products = vec![None; program.matrices.len()];
    let ops: Vec<&Op> = program.ops().collect();
    for (index, op) in ops.iter().enumerate() {
        if let Op::Experts(op) = op {
            let first = if op.curve.is_some() && op.bases.is_none() { Product::Gated } else { Product::Whole };
            (products[op.first.0], products[op.down.0]) = (Some(first), Some(Product::Whole));
        }
        let Op::Matmul { input, matrix, out } = **op else { continue };
        let half = program.buffers[out.0].width / 2;
        let halves = [0, half].map(|offset| View { buffer: out, offset, width: half });
        let inputs = program.buffers[input.0].width;
        let next = ops.get(index + 1).copied();
        // Blocks write the result while others still read the input, and two buffers of one width may be the same.
        let may_fuse = half != inputs && matches!(next, Some(&Op::Glu { gate, up, .. }) if [gate, up] == halves);
        let product = match (program.matrices[matrix.0].slicing, next) {
            (Some(Slicing { slices: 1, .. }), _) if may_fuse => Product::Gated,
            (Some(Slicing { slices, .. }), _) => Product::Cut(slices),
            _ if may_fuse && (2 * half >= MANY_OUTPUTS || inputs < LONG_SUM) => Product::Gated,
            (
                _,
                Some(Op::Streams(Streams::Squeeze { input: read, .. } | Streams::Collapse(Collapse { raw: read, .. }))),
            ) if read.buffer == out => Product::Fine,
            // A tower's passes have rows enough to fill a GPU, and few inputs to spread a slice's stores over.
            _ if program.readout == Some(program.logits) => Product::Whole,
            _ if out == program.logits || Some(out) == program.readout => Product::Whole,
            _ => Product::Sliced,
        };
        let agreed = products[matrix.0].is_none_or(|earlier| earlier == product);
        products[matrix.0] = Some(if agreed { product } else { Product::Whole });
    }
    products.into_iter().map(|product| product.unwrap_or(Product::Whole)).collect()
}

/// [`Backend::summations`](crate::backend::Backend::summations), for a GPU whose matmul can leave so many slices of a
/// format apart.
pub fn summations(
    program: &Program,
    weights: &dyn Weights,
    most_apart: impl Fn(Format) -> usize,
) -> Result<Vec<Summation>> {
    let summation = |(spec, product): (&MatrixSpec, Product)| {
        let inputs = spec.shape().inputs;
        if spec.loan.is_some() {
            return Ok(Summation::unbroken(inputs));
        }
        let layout = Layout::new(spec.format(weights)?, spec.shape(), product)?;
        let cuts = layout.cuts().into_iter().take(layout.slices() + 1).map(|cut| (cut * CHUNK).min(inputs));
        Ok(Summation { cuts: cuts.collect(), most_apart: most_apart(layout.format) })
    };
    program.matrices.iter().zip(products(program)).map(summation).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::check::Probe;
    use crate::checkpoint::Float;

    #[test]
    fn a_joined_gate_is_fused_unless_it_would_overwrite_its_input() {
        let products = |inner: usize| {
            let probe = Probe { inner, heads: 2, ..Probe::small(Format::Dense(Float::Bf16)) };
            products(&probe.program().compile(&probe.weights()).unwrap())[..5].to_vec()
        };
        use Product::{Gated, Sliced, Whole};
        assert_eq!(products(384), [Whole, Sliced, Sliced, Gated, Sliced]);
        assert_eq!(products(256), [Whole, Sliced, Sliced, Sliced, Sliced]);
    }
}
