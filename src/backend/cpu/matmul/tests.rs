//! Every kernel on every instruction set, against the matmul written out plainly.

use half::bf16;
use proptest::prelude::*;

use super::inputs::flush_tiny;
use super::squeeze::Squeeze;
use super::*;
use crate::backend::cpu::tests::{FORMATS, NARROW_FORMATS, every_cpu};
use crate::checkpoint::{self, Matrix, Minifloat, RandomWeights, Shape, Weights};
use crate::sampling::mix;

/// The definition of one output of one row.
fn plainly(matrix: &Matrix, output: usize, x: &[f32], precision: Precision) -> f32 {
    let in_order = |round: fn(f32) -> f32| {
        (0..x.len()).fold(0.0, |sum, input| round(matrix.get(output, input)).mul_add(round(x[input]), sum))
    };
    match (matrix.format, precision) {
        (Format::Dense(Float::Bf16), _) => in_order(|value| {
            let rounded = bf16::from_f32(value).to_f32();
            if rounded.abs() < 2f32.powi(-50) { 0.0 } else { rounded }
        }),
        (Format::Affine { bits, group, scales }, Precision::Auto) => {
            let code = |input: usize| i32::from(checkpoint::code(matrix.row(output), bits, input));
            let mut sum = 0.0;
            for first in (0..x.len()).step_by(group) {
                let at = (output * x.len() + first) / group;
                let mut x_total = 0.0;
                for block in (first..first + group).step_by(32).map(|start| start..start + 32) {
                    let (largest, byte) = rounded_block(x, block.start);
                    let dot: i32 = block.clone().map(|input| code(input) * byte(input)).sum();
                    sum = (dot as f32).mul_add(scales.read(&matrix.scales, at) * (largest / 127.0), sum);
                    x_total = (largest / 127.0).mul_add(block.map(byte).sum::<i32>() as f32, x_total);
                }
                sum = scales.read(&matrix.biases, at).mul_add(x_total, sum);
            }
            sum
        }
        (Format::Minifloat(mini), _) => minifloats_plainly(matrix, mini, output, x, precision),
        _ => in_order(|value| value),
    }
}

fn minifloats_plainly(matrix: &Matrix, mini: Minifloat, output: usize, x: &[f32], precision: Precision) -> f32 {
    let (scaling, value) =
        (mini.scaling(), |input| mini.value(checkpoint::code(matrix.row(output), mini.bits(), input)));
    let scale = |input| scaling.read(&matrix.scales[output * scaling.bytes(x.len())..], input / scaling.group());
    let sum = match (mini.bits(), precision) {
        (4, Precision::Auto) => (0..x.len()).step_by(16).fold(0.0, |sum, first| {
            let (largest, byte) = rounded_block(x, first / 32 * 32);
            let (run, step) = (first..first + 16, largest / 127.0);
            let dot: i32 = run.clone().map(|input| (2.0 * value(input) + 12.0) as i32 * byte(input)).sum();
            let offset = (-12 * run.map(byte).sum::<i32>()) as f32 * step;
            (dot as f32).mul_add(step, offset).mul_add(scale(first) / 2.0, sum)
        }),
        // The kernel's zeros have no sign.
        (4, _) => (0..x.len()).fold(0.0, |sum, input| (value(input) * scale(input) + 0.0).mul_add(x[input], sum)),
        _ => (0..x.len()).fold(0.0, |sum, input| (value(input) * scale(input)).mul_add(x[input], sum)),
    };
    sum * matrix.factors[output] as f32
}

/// The largest magnitude among the 32 inputs from `first`, and the byte that each of them becomes.
fn rounded_block(x: &[f32], first: usize) -> (f32, impl Fn(usize) -> i32) {
    let largest = x[first..first + 32].iter().fold(1e-30, |largest, x| x.abs().max(largest));
    (largest, move |input| (f64::from(x[input]) * f64::from(127.0 / largest)).round_ties_even() as i32)
}

fn pack(matrix: &Matrix) -> (Layout, Vec<u8>) {
    let layout = Layout { shape: matrix.shape, format: matrix.format };
    let mut panels = vec![0; layout.bytes()];
    layout.pack(&mut panels, matrix, 0);
    (layout, panels)
}

fn multiply(cpu: &Cpu, matrix: &Matrix, input: &[f32], refine: bool) -> Vec<f32> {
    let (layout, panels) = pack(matrix);
    let mut out = vec![f32::NAN; input.len() / matrix.shape.inputs * matrix.shape.outputs];
    Matmul { layout, panels: &panels, input, out: &mut out, refine, scratch: &mut Vec::new() }.run(cpu);
    out
}

fn assert_equals_definition(matrix: &Matrix, input: &[f32]) {
    for precision in [Precision::Auto, Precision::Full] {
        let row = |x| (0..matrix.shape.outputs).map(move |output| plainly(matrix, output, x, precision).to_bits());
        let expected: Vec<u32> = input.chunks(matrix.shape.inputs).flat_map(row).collect();
        for cpu in every_cpu(2, precision) {
            for rows in 1..=input.len() / matrix.shape.inputs {
                let got = multiply(&cpu, matrix, &input[..rows * matrix.shape.inputs], false);
                let same = got.iter().zip(&expected).all(|(got, &expected)| got.to_bits() == expected);
                assert!(same, "{rows} rows of {} at {precision:?} on {}", matrix.format, cpu.isa.name());
            }
        }
    }
}

const SHAPE: Shape = Shape { outputs: 75, inputs: 256 };

fn every_format() -> impl Iterator<Item = Format> {
    FORMATS.into_iter().chain(NARROW_FORMATS).chain(Minifloat::ALL.map(Format::Minifloat))
}

#[test]
fn every_kernel_equals_the_definition() {
    let noise = RandomWeights { format: FORMATS[0] }.vector("x", 26 * SHAPE.inputs).unwrap();
    // Rows of ordinary values, of zeros, and of values small enough to make subnormal products.
    let size = |at: usize| [8.0, 1e4, 0.0, 1e-37, 1e-13][at / SHAPE.inputs % 5];
    let input: Vec<f32> = noise.iter().enumerate().map(|(at, noise)| (noise - 1.0) * size(at)).collect();
    for format in every_format() {
        assert_equals_definition(&RandomWeights { format }.matrix("w", SHAPE).unwrap(), &input);
    }
}

#[test]
fn the_largest_codes_and_activations_do_not_saturate() {
    let input = [[1.0; SHAPE.inputs], [-1.0; SHAPE.inputs]].concat();
    for bits in checkpoint::AFFINE_BITS {
        let weights = RandomWeights { format: Format::Affine { bits, group: 128, scales: Float::Bf16 } };
        let mut matrix = weights.matrix("w", SHAPE).unwrap();
        matrix.data.to_mut().fill(0xff);
        assert_equals_definition(&matrix, &input);
    }
    let mut sixes = RandomWeights::matrix_in(Format::Minifloat(Minifloat::Nvfp4), "w", SHAPE);
    sixes.data.to_mut().fill(0x77);
    assert_equals_definition(&sixes, &input);
}

/// Weights of either sign, of which about one in `rarity` is anywhere under the rest, which span `binades`.
fn bf16_matrix(shape: Shape, seed: u64, top: u64, binades: u64, rarity: u64) -> Matrix<'static> {
    let weights = (0..(shape.outputs * shape.inputs) as u64).map(|at| {
        let random = mix(mix(seed) ^ at);
        let below = (random >> 16) % if (random >> 40).is_multiple_of(rarity) { top + 1 } else { binades };
        flush_tiny((random & 0x807f | top.saturating_sub(below) << 7) as u16)
    });
    let mut matrix = RandomWeights::matrix_in(Format::Dense(Float::Bf16), "w", shape);
    matrix.data = weights.flat_map(u16::to_le_bytes).collect();
    matrix
}

#[test]
fn squeezed_panels_give_the_definition_s_bits() {
    let matrix = bf16_matrix(SHAPE, 1, 127, 16, 500);
    let (layout, panels) = pack(&matrix);
    let first = Squeeze::of(&panels[..layout.panel_bytes()]);
    let narrow = (0..SHAPE.inputs / 8).filter(|&run| first.is_narrow(run)).count();
    assert!((8..28).contains(&narrow), "both kinds of run are needed, but {narrow} of 32 are narrow");
    assert_eq!(first.runs.len(), layout.panel_bytes() - 128 * narrow);

    let input = RandomWeights { format: FORMATS[0] }.vector("x", 192 * SHAPE.inputs).unwrap();
    assert_equals_definition(&matrix, &input[..26 * SHAPE.inputs]);
    // So many rows have the whole panel widened first.
    for cpu in every_cpu(2, Precision::Auto) {
        let few = input.chunks(16 * SHAPE.inputs).flat_map(|rows| multiply(&cpu, &matrix, rows, false));
        assert_eq!(multiply(&cpu, &matrix, &input, false), Vec::from_iter(few), "{}", cpu.isa.name());
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(64))]

    /// Infinities, NaNs and panels of zeros among them.
    #[test]
    fn squeezing_loses_no_bit(
        (outputs, blocks) in (1..70usize, 1..30usize),
        seed: u64,
        top in prop_oneof![Just(0), Just(255), 70..255u64],
        (binades, rarity) in (1..20u64, 1..2000u64),
    ) {
        let matrix = bf16_matrix(Shape { outputs, inputs: blocks * BLOCK }, seed, top, binades, rarity);
        let ((layout, panels), mut values) = (pack(&matrix), vec![0.0; blocks * BLOCK]);
        for output in 0..outputs {
            layout.read_output(&panels, output, &mut values);
            let bytes = values.iter().flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes());
            prop_assert!(bytes.eq(matrix.row(output).iter().copied()), "output {output}");
        }
    }
}

#[test]
fn refining_removes_nearly_all_of_int8_s_error() {
    let weights = RandomWeights { format: FORMATS[3] };
    let (matrix, input) = (weights.matrix("w", SHAPE).unwrap(), weights.vector("x", 7 * SHAPE.inputs).unwrap());
    let exact = multiply(&Cpu::new(1, Precision::Full).unwrap(), &matrix, &input, false);
    for cpu in every_cpu(2, Precision::Auto) {
        let [rounded, refined] = [false, true].map(|refine| {
            multiply(&cpu, &matrix, &input, refine)
                .iter()
                .zip(&exact)
                .map(|(got, exact)| (got - exact).abs())
                .sum::<f32>()
        });
        assert!(refined < rounded / 100.0, "{refined} against {rounded} on {}", cpu.isa.name());
    }
}

#[test]
fn a_nan_spoils_its_own_row_and_no_other() {
    let mut input = vec![1.0; 2 * SHAPE.inputs];
    input[70] = f32::NAN;
    for (format, cpu) in every_format().flat_map(|format| every_cpu(1, Precision::Auto).map(move |cpu| (format, cpu))) {
        let out = multiply(&cpu, &RandomWeights { format }.matrix("w", SHAPE).unwrap(), &input, true);
        assert!(out.iter().enumerate().all(|(at, value)| value.is_nan() == (at < SHAPE.outputs)), "{format}");
    }
}

#[test]
fn stacked_parts_read_back_as_they_were() {
    for format in every_format() {
        let weights = RandomWeights { format };
        let parts = ["a", "b"].map(|name| weights.matrix(name, SHAPE).unwrap());
        let layout = Layout { shape: Shape { outputs: 2 * SHAPE.outputs, ..SHAPE }, format };
        let mut panels = vec![0; layout.bytes()];
        (0..2).for_each(|part| layout.pack(&mut panels, &parts[part], part * SHAPE.outputs));
        for output in 0..layout.shape.outputs {
            let mut values = [0.0; SHAPE.inputs];
            layout.read_output(&panels, output, &mut values);
            let part = &parts[output / SHAPE.outputs];
            assert_eq!(values, std::array::from_fn(|input| part.get(output % SHAPE.outputs, input)), "{format}");
        }
    }
}
