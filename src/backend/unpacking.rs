//! The checks that a backend gives every minifloat code its value, under every scale, and every trellis its own.

use anyhow::{Context, Result, ensure};

use super::Backend;
use super::check::{chain, logits};
use crate::checkpoint::{Float, Format, Matrix, Minifloat, RandomWeights, Scaling, Shape, Weights};
use crate::program::{Builder, Capacity, Op};

/// Its square root is a power of two, so a norm turns a one among zeros into that exactly.
const WIDTH: usize = 256;
const SHAPE: Shape = Shape { outputs: 128, inputs: WIDTH };

/// An `identity` matrix, gains of one, and under any other name every code of a format and scales over its range.
struct EveryCode(Format);

impl Weights for EveryCode {
    fn format(&self, module: &str, _: Shape) -> Result<Format> {
        Ok(if module == "identity" { Format::Dense(Float::Bf16) } else { self.0 })
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        let mut matrix = RandomWeights::matrix_in(self.format(module, shape)?, module, shape);
        if module == "identity" {
            let data = matrix.data.to_mut();
            (0..WIDTH * WIDTH).for_each(|at| Float::Bf16.write(data, at, f32::from(at / WIDTH == at % WIDTH)));
        } else if let Format::Minifloat(mini) = self.0
            && mini.scaling() != Scaling::F32
        {
            let (least, count) = if mini.scaling() == Scaling::E4m3 { (0, 127) } else { (107, 29) };
            matrix.scales.to_mut().iter_mut().enumerate().for_each(|(at, scale)| *scale = least + (at % count) as u8);
        }
        Ok(matrix)
    }

    fn vector(&self, _: &str, len: usize) -> Result<Vec<f32>> {
        Ok(vec![1.0; len])
    }
}

/// Reads each matrix back through its matmul, a column at a time, and as a table, a row at a time. `rounds_blocks` is
/// whether the backend rounds a code times a block's f32 scale to bf16.
pub fn check_unpacking(backend: &dyn Backend, rounds_blocks: bool) -> Result<()> {
    Minifloat::ALL.into_iter().try_for_each(|mini| {
        let weights = EveryCode(Format::Minifloat(mini));
        let (matrix, columns) = (weights.matrix("packed", SHAPE)?, through(backend, &weights, "identity", "packed")?);
        let rounding = if rounds_blocks && mini == Minifloat::BlockFp8 { 4e-3 } else { 1e-6 };
        for (output, input) in (0..SHAPE.outputs).flat_map(|output| (0..WIDTH).map(move |input| (output, input))) {
            let (exact, got) = (matrix.get(output, input), columns[input][output] / 16.0);
            // With int8 activations, even a zero carries a rounding of its group's size.
            let group = (input / 16 * 16..).take(16).map(|other| matrix.get(output, other).abs()).fold(0.0, f32::max);
            let allowed = rounding * exact.abs() + if mini.bits() == 4 { 1e-6 * group } else { 0.0 };
            ensure!((got - exact).abs() <= allowed, "{} at {output}, {input}: {got}, not {exact}", mini.name());
        }
        for (token, got) in through(backend, &weights, "packed", "identity")?.into_iter().enumerate() {
            let row: Vec<f32> = (0..WIDTH).map(|input| matrix.get(token, input)).collect();
            let size = (row.iter().map(|value| value * value).sum::<f32>() / WIDTH as f32).sqrt();
            // The norm's result is rounded to bf16.
            let close = |(exact, got): (&f32, &f32)| (got * size - exact).abs() <= (4e-3 + rounding) * exact.abs();
            ensure!(row.iter().zip(&got).all(close), "row {token} of a table in {}", mini.name());
        }
        Ok(())
    })
}

/// The same for each width and codebook of EXL3. `rounding` is the most by which the backend may round a weight.
#[cfg(test)]
pub fn check_trellises(backend: &dyn Backend, rounding: f32) -> Result<()> {
    crate::checkpoint::Trellis::all().try_for_each(|trellis| {
        let weights = EveryCode(Format::Trellis(trellis));
        let (matrix, columns) = (weights.matrix("packed", SHAPE)?, through(backend, &weights, "identity", "packed")?);
        for (output, input) in (0..SHAPE.outputs).flat_map(|output| (0..WIDTH).map(move |input| (output, input))) {
            let (exact, got) = (matrix.get(output, input), columns[input][output] / 16.0);
            ensure!(
                (got - exact).abs() <= rounding * exact.abs(),
                "{trellis} at {output}, {input}: {got}, not {exact}"
            );
        }
        Ok(())
    })
}

/// The logits of every token in a model that is only a table, a norm and a head, which is left in its own bases.
fn through(backend: &dyn Backend, weights: &EveryCode, table: &str, head: &str) -> Result<Vec<Vec<f32>>> {
    let [tokens, outputs] = [table, head].map(|name| if name == "identity" { WIDTH } else { SHAPE.outputs });
    let mut b = Builder::default();
    let mut stream = b.embed(table, tokens, WIDTH);
    let x = b.norm(&mut stream, "norm", 1e-36);
    let out = b.linear(x, head, outputs);
    let capacity = Capacity { rows: WIDTH, outputs: WIDTH, slots: WIDTH, pages: 4, sequences: 1, poisoned: true };
    let mut program = b.finish(out).compile(weights)?;
    if let [norm, Op::Rotate(rotation), Op::Matmul { matrix, out, .. }, _] = &program.head[..] {
        program.head = vec![norm.clone(), Op::Matmul { input: rotation.input, matrix: *matrix, out: *out }];
    }
    let mut runner = backend.load(&program, weights, capacity)?;
    let batch = chain(&[0, 1, 2, 3], 0, &Vec::from_iter(0..tokens as u32));
    logits(runner.as_mut(), &batch).with_context(|| weights.0.to_string())
}
