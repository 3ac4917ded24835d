//! The families' logits on a card.

use anyhow::Result;

use super::*;
use crate::backend::cuda::{Cuda, FP8_TOLERANCE};
use crate::checkpoint::{Format, InputScale, Matrix, Minifloat, Shape};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn matches_transformers() {
    check_gpu(&Cuda::open(0, false).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU, and TENSORFOLD_CHECKPOINT set to the output of `tests/checkpoints.py wide`"]
fn matches_transformers_on_a_given_checkpoint() {
    check_given_checkpoint(&Cuda::open(0, false).unwrap());
}

/// Each layer of experts makes near ties fall the other way in more rows, in any arithmetic but the exact one.
#[test]
#[ignore = "needs an NVIDIA GPU, and TENSORFOLD_CHECKPOINT set to the output of tests/wide_{mixtures,streams}.py"]
fn is_closer_to_float32_than_bfloat16_is_on_a_given_checkpoint() {
    let (cuda, dir) = (Cuda::open(0, false).unwrap(), folder_from("TENSORFOLD_CHECKPOINT"));
    let ([exact, theirs], ours) = beside_transformers(&dir, ["logits", "bfloat16"], |program, weights, tokens| {
        run(&mut *load(&cuda, program, weights, tokens.len()), tokens)
    });
    let [theirs, ours] = [theirs, ours].map(|got| {
        let error = |row: usize| check_close(&exact[row..=row], &got[row..=row], f32::MAX, 0).unwrap();
        let mut errors = Vec::from_iter((0..exact.len()).map(error));
        errors.sort_by(f32::total_cmp);
        [50, 90, 99].map(|percentile| errors[errors.len() * percentile / 100])
    });
    println!("The 50th, 90th and 99th percentiles are off by {ours:.3?}, and in bfloat16 by {theirs:.3?}");
    assert!(ours.iter().zip(theirs).all(|(&ours, theirs)| ours <= theirs));
}

#[test]
#[ignore = "needs an NVIDIA GPU with FP8 instructions"]
fn fp8_activations_stay_near_transformers() {
    check_backend(&Cuda::open(0, false).unwrap().with_fp8_inputs(true), &fixture("llama-fp8"), FP8_TOLERANCE);
}

/// A checkpoint's projections in FP8, with a scale for each output and for each row of inputs.
struct InFp8<W>(W);

impl<W: Weights> Weights for InFp8<W> {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        if module.ends_with("_proj") { Ok(Format::Minifloat(Minifloat::Fp8)) } else { self.0.format(module, shape) }
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        let (stored, format) = (self.0.matrix(module, shape)?, self.format(module, shape)?);
        if format == stored.format {
            return Ok(stored);
        }
        let halfway =
            Vec::from_iter((0..126).map(|code| (Minifloat::Fp8.value(code) + Minifloat::Fp8.value(code + 1)) / 2.0));
        let (mut codes, mut factors) = (Vec::new(), Vec::new());
        for output in 0..shape.outputs {
            let row = Vec::from_iter((0..shape.inputs).map(|input| stored.get(output, input)));
            let factor = row.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs() / 448.0));
            let code = |&x: &f32| halfway.partition_point(|&it| it < x.abs() / factor) as u8 | u8::from(x < 0.0) << 7;
            codes.extend(row.iter().map(code));
            factors.push(factor.into());
        }
        Ok(Matrix { factors, input_scale: Some(InputScale::ByRow), ..Matrix::new(shape, format, codes) })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.0.vector(name, len)
    }
}

/// The CPU keeps packed weights' activations in f32.
#[test]
#[ignore = "needs an NVIDIA GPU with FP8 instructions, and TENSORFOLD_CHECKPOINT set to a real checkpoint"]
fn agrees_with_the_cpu_on_real_text() {
    let checkpoint = Checkpoint::open(&folder_from("TENSORFOLD_CHECKPOINT")).unwrap();
    let (cuda, stored) = (Cuda::open(0, false).unwrap(), || checkpoint.weights().unwrap());
    let (four_bits, fp8) = (Quantized::new(Arc::new(stored()), 4), InFp8(stored()));
    let cases: [(_, &dyn Weights, _, _); _] =
        [("4-bit", &four_bits, false, 1e-3), ("FP8", &fp8, false, 1e-3), ("FP8, checkpoint", &fp8, true, 5e-2)];
    for (name, weights, fp8_inputs, most) in cases {
        let agreement = Agreement::with_the_cpu(&cuda.clone().with_fp8_inputs(fp8_inputs), &checkpoint, weights, 8);
        println!("{name}: {:.1}%, KL {:.1e}", agreement.top1, agreement.divergence);
        assert!(agreement.divergence < most);
    }
}
