//! A small vision tower, against the reference.

use anyhow::{Result, bail};

use crate::backend::Backend;
use crate::backend::check::check_close;
use crate::checkpoint::{Float, Format, RandomWeights};
use crate::program::reference::logits_with;
use crate::program::{AttentionSpec, Batch, Bend, Builder, Capacity, Node, Outcome, Output, Picture, Program, Role};
use crate::sampling::mix;

const WIDTH: usize = 64;
const PICTURE: Picture = Picture { start: 0, rows: 3, columns: 6, side: 2 };

fn program() -> Program {
    let mut b = Builder::default();
    let (patch, placed) = (b.given(0, 32, Role::Activation), b.given(32, WIDTH, Role::Plain));
    let (stream, rope) = (b.biased_stream(patch, "patch", WIDTH, Some(placed)), b.axial_rope(10.0, 24));
    for layer in ["0", "1"] {
        let x = b.layer_norm(b.whole(stream.buffer()), &format!("{layer}.norm"), 1e-6, Role::Activation);
        let all = b.biased(x, &format!("{layer}.qkv"), 3 * WIDTH);
        let mixed = b.block_attention(all, &AttentionSpec::plain(32, rope));
        b.add_biased(&stream, mixed, &format!("{layer}.out"));
    }
    let x = b.bend(stream.buffer(), Bend::TanhGelu);
    let joined = b.join_rows(x, 4);
    let hidden = b.bent(joined, "first", WIDTH, Bend::Gelu);
    let features = b.biased(hidden, "second", 32);
    b.finish(features)
}

pub fn check_tower(backend: &dyn Backend, tolerance: f32) -> Result<()> {
    let (program, weights) = (program(), RandomWeights { format: Format::Dense(Float::Bf16) });
    let (rows, is_last) = (PICTURE.positions().len(), |row: usize| row % 4 == 3);
    let given = (0..(rows * program.given_width()) as u64).map(|at| (mix(at) % 64) as f32 / 16.0 - 2.0);
    let given = Vec::from_iter(given);
    let exact = logits_with(&program, &weights, &vec![0; rows], vec![(PICTURE, given.clone())])?;
    let exact = Vec::from_iter(exact.into_iter().skip(3).step_by(4));

    let (mut nodes, mut batch) = (Node::chain(&vec![0; rows]), Batch::default());
    nodes.iter_mut().enumerate().for_each(|(row, node)| node.output = is_last(row).then_some(Output::Logits));
    batch.push(&[0, 1], 0, &nodes, 0);
    batch.join_block();
    batch.show(vec![PICTURE]);
    batch.give(0..rows, given);
    let capacity = Capacity { rows, outputs: rows / 4, slots: rows, pages: 2, sequences: 1, poisoned: true };
    let outcomes = backend.load(&program.compile(&weights)?, &weights, capacity)?.run(&batch)?;
    let got = outcomes.into_iter().map(|outcome| match outcome {
        Outcome::Logits(row) => Ok(row),
        other => bail!("asked for logits and got {other:?}"),
    });
    check_close(&exact, &got.collect::<Result<Vec<_>>>()?, tolerance, 0).map(drop)
}

#[cfg(test)]
mod tests {
    use crate::backend::Precision;
    use crate::backend::cpu::Cpu;

    #[test]
    fn the_cpu_s_tower_is_accurate() {
        super::check_tower(&Cpu::new(2, Precision::Auto).unwrap(), 1e-2).unwrap();
    }
}
